#pragma once

// The scratch memory of the CUDA back end, and the tables that it sends there.

#include <cstring>

#include "cuda/launcher.hpp"

namespace thalweg::cuda {

/// Device memory that only grows. Outgrown pieces are kept, since a captured graph may still use them;
/// doubling keeps their total below the size of the last.
class Arena {
 public:
  template <class T>
  T* reserve(const Launcher& launcher, std::size_t count) {
    if (const std::size_t bytes = count * sizeof(T); pieces_.empty() || bytes > bytes_) {
      const std::size_t grown = std::max({bytes, 2 * bytes_, std::size_t{4096}});
      pieces_.push_back(launcher.allocate(grown));
      bytes_ = grown;
    }
    return static_cast<T*>(pieces_.back().get());
  }

 private:
  std::size_t bytes_ = 0;
  std::vector<std::shared_ptr<void>> pieces_;
};

/// Arrays that travel to the device together.
class Table {
 public:
  /// Where an array will lie.
  template <class T>
  struct Section {
    std::size_t piece = 0;
  };

  void clear() { pieces_.clear(); }

  template <class T>
  Section<T> add(std::span<const T> items) {
    static_assert(std::is_trivially_copyable_v<T>);
    const std::size_t start = pieces_.size();
    pieces_.resize(start + (items.size_bytes() + sizeof(Piece) - 1) / sizeof(Piece));
    if (!items.empty()) {
      std::memcpy(&pieces_[start], items.data(), items.size_bytes());
    }
    return {start};
  }

  void upload(Launcher& launcher) {
    on_device_ = arena_.reserve<Piece>(launcher, pieces_.size());
    if (!large_) {
      large_ = launcher.gpu().takes_large_arguments();
    }
    const bool large = *large_ && pieces_.size() > SmallUpload::capacity;
    for (std::size_t done = 0; done < pieces_.size();) {
      done += large ? upload_part<LargeUpload>(launcher, Common::large_upload, done)
                    : upload_part<SmallUpload>(launcher, Common::small_upload, done);
    }
  }

  template <class T>
  const T* operator[](Section<T> section) const {
    return reinterpret_cast<const T*>(on_device_ + section.piece);
  }

 private:
  template <class Arguments>
  std::size_t upload_part(Launcher& launcher, Common kernel, std::size_t first) {
    const std::size_t count = std::min<std::size_t>(Arguments::capacity, pieces_.size() - first);
    Arguments arguments{on_device_ + first, static_cast<int>(count), {}};
    std::copy_n(&pieces_[first], count, arguments.pieces.begin());
    launcher.launch(kernel, core::divide_up(arguments.count, threads_per_block), arguments);
    return count;
  }

  Arena arena_;
  std::vector<Piece> pieces_;
  Piece* on_device_ = nullptr;
  std::optional<bool> large_;  ///< Whether the device takes `LargeUpload`.
};

}  // namespace thalweg::cuda
