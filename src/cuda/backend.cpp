// The host's side of the CUDA back end: it lays out tables and queues launches, and never waits.

#include "plan/backend.hpp"

#include <algorithm>
#include <cstring>

#include "cuda/launch.hpp"

namespace thalweg {
namespace cuda {
namespace {

using core::divide_up;
using core::Job;

/// Device memory that only grows. Outgrown pieces are kept, since a captured graph may still use them;
/// doubling keeps their total below the size of the last.
class Arena {
 public:
  explicit Arena(int device) : device_(device) {}

  template <class T>
  T* reserve(std::size_t count) {
    if (const std::size_t bytes = count * sizeof(T); pieces_.empty() || bytes > bytes_) {
      const std::size_t grown = std::max({bytes, 2 * bytes_, std::size_t{4096}});
      pieces_.push_back(allocate(device_, grown));
      bytes_ = grown;
    }
    return static_cast<T*>(pieces_.back().get());
  }

 private:
  int device_;
  std::size_t bytes_ = 0;
  std::vector<Memory> pieces_;
};

/// Arrays that travel to the device together.
class Table {
 public:
  /// Where an array will lie.
  template <class T>
  struct Section {
    std::size_t packet = 0;
  };

  explicit Table(int device) : arena_(device) {}

  void clear() { packets_.clear(); }

  template <class T>
  Section<T> add(std::span<const T> items) {
    static_assert(std::is_trivially_copyable_v<T>);
    const std::size_t start = packets_.size();
    packets_.resize(start + (items.size_bytes() + sizeof(Packet<4>) - 1) / sizeof(Packet<4>));
    if (!items.empty()) {
      std::memcpy(&packets_[start], items.data(), items.size_bytes());
    }
    return {start};
  }

  void upload(const Queue& queue) {
    on_device_ = arena_.reserve<Packet<4>>(packets_.size());
    for (std::size_t done = 0; done < packets_.size();) {
      done += packets_.size() - done <= SmallUpload::capacity ? upload_piece<SmallUpload>(queue, done)
                                                              : upload_piece<LargeUpload>(queue, done);
    }
  }

  template <class T>
  const T* operator[](Section<T> section) const {
    return reinterpret_cast<const T*>(on_device_ + section.packet);
  }

 private:
  template <class Kernel>
  std::size_t upload_piece(const Queue& queue, std::size_t first) {
    const std::size_t count = std::min<std::size_t>(Kernel::capacity, packets_.size() - first);
    Kernel kernel{on_device_ + first, static_cast<int>(count), {}};
    std::copy_n(&packets_[first], count, kernel.packets.begin());
    launch(queue, divide_up(kernel.count, threads_per_block), &kernel);
    return count;
  }

  Arena arena_;
  std::vector<Packet<4>> packets_;
  Packet<4>* on_device_ = nullptr;
};

/// The kernels that are launched over jobs. Each has its own count of chunks for each job.
enum Launch : std::uint8_t { plain, mixed, wide, norm, launch_kinds };

Launch pass_for(const Job& job, const core::Batch& batch) {
  if (job.weight.dtype == DType::float64) {
    return wide;
  }
  const auto is_plain = [](const Operand& o) {
    return o.dtype == DType::float32 && o.geometry == Operand::flat;
  };
  const auto accumulators = std::span(batch.accumulators).subspan(job.first_accumulator, job.accumulators);
  return is_plain(job.weight) && is_plain(job.grad) &&
                 std::all_of(job.state.begin(), job.state.end(), is_plain) &&
                 std::all_of(accumulators.begin(), accumulators.end(),
                             [&](const core::Accumulator& a) { return is_plain(a.operand); })
             ? plain
             : mixed;
}

class CudaBackend final : public core::Backend {
 public:
  explicit CudaBackend(int device)
      : queue_(device, {}),
        table_(device),
        constants_(device),
        partials_(device),
        verdict_(device),
        numbers_(device) {}

  void begin(const Execution& execution) override { queue_ = Queue(queue_.device, execution); }

  Scratch scratch(std::size_t count) override {
    if (skipped_in_a_row_ == nullptr) {
      skipped_in_a_row_ = allocate(queue_.device, sizeof(std::int64_t), Residence::pinned_host);
      *static_cast<std::int64_t*>(skipped_in_a_row_.get()) = 0;
    }
    return {verdict_.reserve<core::Verdict>(1), numbers_.reserve<double>(count),
            static_cast<std::int64_t*>(skipped_in_a_row_.get())};
  }

  void load(const core::Batch& batch, std::span<const Group> groups) override {
    batch_ = &batch;
    // Each job carries its own copy of its group, so the launches do not depend on the number of groups.
    job_groups_.clear();
    for (auto& starts : starts_) {
      starts.assign(1, 0);
    }
    for (const Job& job : batch.jobs) {
      job_groups_.push_back(job.rule != Job::no_rule ? groups[job.group] : Group{});
      std::array<std::int64_t, launch_kinds> chunks{};
      chunks[pass_for(job, batch)] = divide_up(block_count(job), chunk_blocks);
      chunks[norm] = job.norm_part >= 0 ? divide_up(size_of(job), chunk_elements) : 0;
      for (std::size_t kind = 0; kind < launch_kinds; ++kind) {
        starts_[kind].push_back(starts_[kind].back() + chunks[kind]);
      }
    }
    table_.clear();
    jobs_ = table_.add<Job>(batch.jobs);
    groups_ = table_.add<Group>(job_groups_);
    geometry_ = table_.add<std::int64_t>(batch.geometry);
    accumulators_ = table_.add<core::Accumulator>(batch.accumulators);
    for (std::size_t kind = 0; kind < launch_kinds; ++kind) {
      device_starts_[kind] = table_.add<std::int64_t>(starts_[kind]);
    }
    // Reserved now, so that running out of memory stops the step before it writes anything.
    device_constants_ = constants_.reserve<core::Constants>(batch.jobs.size());
    table_.upload(queue_);
  }

  void sum_squares(std::int32_t norm_part, double* out) override {
    const std::int64_t chunks = starts_[norm].back();
    auto* partials = partials_.reserve<double>(chunks);
    run(chunks, SumSquares{list(norm, 0, batch_->jobs.size()), table_[geometry_], norm_part, partials});
    sum(partials, chunks, out);
  }

  void sum(const double* numbers, std::size_t count, double* out) override {
    run(1, Sum{numbers, static_cast<std::int64_t>(count), out, false});
  }

  void decide(const core::Decision& decision, core::Verdict* out) override { run(1, Decide{decision, out}); }

  void step(const core::Verdict* verdict) override {
    const core::Tables tables{table_[geometry_], table_[accumulators_], verdict};
    std::size_t first = 0;
    for (const std::size_t end : batch_->wave_ends) {
      // Counts advance in a launch of their own, since all of a job's blocks read them.
      core::Constants* constants = device_constants_ + first;
      const auto count = static_cast<std::int64_t>(end - first);
      run(divide_up(count, threads_per_block),
          Prologue{table_[jobs_] + first, table_[groups_] + first, constants, count, verdict});
      const auto chunks = [&](Launch kind) { return starts_[kind][end] - starts_[kind][first]; };
      run(chunks(plain), PlainPass{list(plain, first, end), constants, tables});
      run(chunks(mixed), MixedPass{list(mixed, first, end), constants, tables});
      run(chunks(wide), DoublePass{list(wide, first, end), constants, tables});
      first = end;
    }
  }

  void combine(const core::Bundle& bundle, std::span<const double> coefficients) override {
    table_.clear();
    const auto section = table_.add(coefficients);
    const BundleView view = upload(bundle);
    run(divide_up(bundle.size, chunk_elements), Combine{view, table_[section]});
  }

  void gram(const core::Bundle& bundle, double* sums) override {
    table_.clear();
    const BundleView view = upload(bundle);
    const std::int64_t entries = std::int64_t{view.others} * gram_columns;
    const std::int64_t chunks = divide_up(bundle.size, chunk_elements);
    auto* partials = partials_.reserve<double>(entries * chunks);
    run(view.others * chunks, Gram{view, partials});
    run(entries, Sum{partials, chunks, sums, true});
  }

 private:
  template <class Kernel>
  void run(std::int64_t blocks, const Kernel& kernel) {
    if (blocks > 0) {
      launch(queue_, blocks, &kernel);
    }
  }

  [[nodiscard]] JobList list(Launch kind, std::size_t first, std::size_t end) const {
    return {table_[jobs_] + first, table_[device_starts_[kind]] + first,
            static_cast<std::int64_t>(end - first)};
  }

  BundleView upload(const core::Bundle& bundle) {
    const auto operands = table_.add<Operand>(bundle.operands);
    const auto geometry = table_.add<std::int64_t>(bundle.geometry);
    table_.upload(queue_);
    return {table_[operands], table_[geometry], bundle.size, static_cast<int>(bundle.operands.size() - 1)};
  }

  Queue queue_;
  Table table_;
  Arena constants_, partials_, verdict_, numbers_;
  Memory skipped_in_a_row_{nullptr, nullptr};

  const core::Batch* batch_ = nullptr;
  std::vector<Group> job_groups_;
  std::array<std::vector<std::int64_t>, launch_kinds> starts_;
  Table::Section<Job> jobs_;
  Table::Section<Group> groups_;
  Table::Section<std::int64_t> geometry_;
  Table::Section<core::Accumulator> accumulators_;
  std::array<Table::Section<std::int64_t>, launch_kinds> device_starts_;
  core::Constants* device_constants_ = nullptr;
};

}  // namespace
}  // namespace cuda

std::unique_ptr<core::Backend> core::make_cuda_backend(int device) {
  return std::make_unique<cuda::CudaBackend>(device);
}

}  // namespace thalweg
