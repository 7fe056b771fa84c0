#include "torch.hpp"

#include <nanobind/ndarray.h>

#include <unordered_map>

#include "plan/message.hpp"
#include "plan/order.hpp"

namespace thalweg::python {
namespace {

/// The layout of DLPackExchangeAPI, major version 1.
struct ExchangeTable {
  std::uint32_t major;
  std::uint32_t minor;
  void* previous;
  std::array<void*, 3> owning_functions;
  int (*view)(void* object, nb::dlpack::dltensor* out);
  int (*current_stream)(std::int32_t device_type, std::int32_t device, void** out);
};

/// What is looked up once in PyTorch. It is never freed.
struct Torch {
  const ExchangeTable* table;
  nb::handle is_neg, is_conj, storage_offset, get_num_threads, tensor, parameter;
};

Torch load_torch() {
  const nb::object module = nb::module_::import_("torch");
  const nb::object tensor = module.attr("Tensor");
  const nb::object capsule = nb::getattr(tensor, "__dlpack_c_exchange_api__", nb::none());
  const auto* table =
      PyCapsule_IsValid(capsule.ptr(), "dlpack_exchange_api") != 0
          ? static_cast<ExchangeTable*>(PyCapsule_GetPointer(capsule.ptr(), "dlpack_exchange_api"))
          : nullptr;
  if (table == nullptr || table->major != 1 || table->view == nullptr) {
    throw std::runtime_error("Thalweg needs PyTorch 2.10 or later, for version 1 of DLPack's exchange table");
  }
  const auto keep = [](nb::object object) { return object.release(); };
  return {table,
          keep(tensor.attr("is_neg")),
          keep(tensor.attr("is_conj")),
          keep(tensor.attr("storage_offset")),
          keep(module.attr("get_num_threads")),
          keep(tensor),
          keep(module.attr("nn").attr("Parameter"))};
}

const Torch& torch() {
  static Torch loaded{};  // Guarded by the GIL: a C++ guard could deadlock with an import that releases it.
  if (loaded.table == nullptr) {
    loaded = load_torch();
  }
  return loaded;
}

std::optional<DType> dtype_from(nb::dlpack::dtype dtype) {
  using enum nb::dlpack::dtype_code;
  const auto is = [&](nb::dlpack::dtype_code code, int bits) {
    return dtype.code == static_cast<std::uint8_t>(code) && dtype.bits == bits && dtype.lanes == 1;
  };
  for (const auto& [matches, result] : {std::pair{is(Float, 32) || is(Complex, 64), DType::float32},
                                        {is(Float, 64) || is(Complex, 128), DType::float64},
                                        {is(Bfloat, 16), DType::bfloat16},
                                        {is(Float, 16), DType::float16},
                                        {is(Int, 16), DType::int16},
                                        {is(Int, 8), DType::int8},
                                        {is(UInt, 8), DType::uint8}}) {
    if (matches) {
      return result;
    }
  }
  return std::nullopt;
}

/// Null if the storage was freed. A view into such storage reports its offset as an address, so a low address
/// is compared with that.
void* address_of(nb::handle tensor, const nb::dlpack::dltensor& found) {
  const auto address = reinterpret_cast<std::uintptr_t>(found.data);
  const bool freed = address == 0 || (address >> 40 == 0 &&
                                      address == nb::cast<std::uintptr_t>(torch().storage_offset(tensor)) *
                                                     (found.dtype.bits / 8));
  return freed ? nullptr : static_cast<char*>(found.data) + found.byte_offset;
}

void add_form(const nb::dlpack::dltensor& found, Digest& form) {
  form.add(std::int64_t{found.device.device_id} << 32 | found.device.device_type << 24 | found.ndim << 16 |
           found.dtype.code << 8 | found.dtype.bits);
  for (std::int32_t d = 0; d < found.ndim; ++d) {
    form.add(found.shape[d] ^ (found.strides != nullptr ? found.strides[d] << 24 : 0));
  }
}

void* current_stream(int device) {
  const nb::gil_scoped_acquire gil;
  void* stream = nullptr;
  if (torch().table->current_stream(nb::device::cuda::value, device, &stream) != 0) {
    throw nb::python_error();
  }
  return stream;
}

std::shared_ptr<void> allocate(int device, std::size_t bytes) {
  const nb::gil_scoped_acquire gil;
  const nb::object module = nb::module_::import_("torch");
  nb::object tensor = module.attr("empty")(bytes, nb::arg("dtype") = module.attr("uint8"),
                                           nb::arg("device") = module.attr("device")("cuda", device));
  void* data = Viewer().view(tensor, "scratch memory").data;
  return {data, [owner = tensor.release()](void* /*data*/) {
            const nb::gil_scoped_acquire gil_again;
            owner.dec_ref();
          }};
}

}  // namespace

nb::handle interned(const char* text) { return PyUnicode_InternFromString(text); }

nb::handle key_for(const char* name) {
  static std::unordered_map<const char*, nb::handle> keys;
  nb::handle& key = keys[name];
  if (!key.is_valid()) {
    key = interned(name);
  }
  return key;
}

nb::handle find(nb::handle dict, nb::handle key) {
  PyObject* value = PyDict_GetItemWithError(dict.ptr(), key.ptr());
  if (value == nullptr && PyErr_Occurred() != nullptr) {
    throw nb::python_error();
  }
  return value;
}

Execution torch_execution() { return {nb::cast<int>(torch().get_num_threads()), current_stream, allocate}; }

Kind kind_of_type(nb::handle type) {
  const nb::handle tensor = torch().tensor;
  if (type.is(tensor) || type.is(torch().parameter)) {
    return Kind::plain;
  }
  const auto derives_from = [&](nb::handle base) {
    return PyType_IsSubtype(reinterpret_cast<PyTypeObject*>(type.ptr()),
                            reinterpret_cast<PyTypeObject*>(base.ptr())) != 0;
  };
  // Importing DTensor takes a second, and none can exist until somebody has.
  const nb::handle module = find(PyImport_GetModuleDict(), key_for("torch.distributed.tensor"));
  if (module.is_valid() && derives_from(nb::object(module.attr("DTensor")))) {
    return Kind::sharded;
  }
  const auto method = [](nb::handle of, const char* name) {
    const nb::object bound = nb::getattr(of, name);
    return nb::getattr(bound, "__func__", bound);
  };
  const auto inherits = [&](nb::handle base, const char* name) {
    return method(type, name).is(method(base, name));
  };
  const bool untouched =
      derives_from(tensor) && inherits(tensor, "__torch_dispatch__") &&
      (inherits(tensor, "__torch_function__") || inherits(torch().parameter, "__torch_function__"));
  return untouched ? Kind::plain : Kind::foreign;
}

Kind Viewer::kind_of(nb::handle tensor) {
  const nb::handle type = tensor.type();
  for (const auto& [known, kind] : kinds_) {
    if (known.is(type)) {
      return kind;
    }
  }
  const auto kind = kind_of_type(type);
  kinds_.emplace_back(nb::borrow(type), kind);
  return kind;
}

std::optional<Viewed> Viewer::try_view(nb::handle tensor, Digest* form) {
  const Kind kind = kind_of(tensor);
  if (form != nullptr) {
    form->add(tensor.type().ptr());
  }
  if (kind != Kind::plain) {
    return kind == Kind::sharded ? try_view(local_of(tensor), form) : std::nullopt;
  }
  nb::dlpack::dltensor found;
  if (torch().table->view(tensor.ptr(), &found) != 0) {
    PyErr_Clear();  // It has no strided memory, or DLPack has no name for its device or dtype.
    return std::nullopt;
  }
  if (form != nullptr) {
    add_form(found, *form);
  }
  const bool cuda = found.device.device_type == nb::device::cuda::value;
  const std::optional<DType> dtype = dtype_from(found.dtype);
  if (!dtype || (!cuda && found.device.device_type != nb::device::cpu::value)) {
    return std::nullopt;
  }
  alive_.push_back(nb::borrow(tensor));
  trail_.visit(tensor.ptr(), found.shape);

  const auto rank = static_cast<std::size_t>(found.ndim);
  std::span<const std::int64_t> shape(found.shape, rank);
  std::span<const std::int64_t> strides(found.strides, found.strides != nullptr ? rank : 0);
  Viewed result{{}, found.dtype.code == static_cast<std::uint8_t>(nb::dlpack::dtype_code::Complex)};
  if (result.complex) {
    auto& pairs_shape = shapes_.emplace_back(shape.begin(), shape.end());
    auto& pairs_strides = shapes_.emplace_back(strides.begin(), strides.end());
    pairs_shape.push_back(2);
    for (std::int64_t& stride : pairs_strides) {
      stride *= 2;
    }
    pairs_strides.resize(strides.empty() ? 0 : rank + 1, 1);
    shape = pairs_shape;
    strides = pairs_strides;
  }
  result.view = result.view.with_borrowed_shape(shape, strides);
  result.view.data = address_of(tensor, found);
  result.view.dtype = *dtype;
  result.view.device = cuda ? Device::cuda(found.device.device_id) : Device{};
  return result;
}

TensorView Viewer::view(nb::handle tensor, const char* name) {
  const std::optional<Viewed> viewed = try_view(tensor);
  if (!viewed || has_lazy_sign(tensor, viewed->complex)) {
    refuse("the ", name, " must be a dense floating-point tensor on the CPU or a CUDA GPU, and not a lazily ",
           "conjugated or negated view");
  }
  return viewed->view;
}

ScalarView Viewer::scalar(nb::handle tensor, const char* name) {
  if (tensor.is_none()) {
    return {};
  }
  const TensorView found = view(tensor, name);
  if (found.size != 1 || found.data == nullptr) {
    refuse(name, " must be a tensor of one element");
  }
  return {found.data, found.dtype, found.device};
}

double* Viewer::numbers(nb::handle tensor, const char* name, std::int64_t size, Device device) {
  return static_cast<double*>(
      core::packed(view(tensor, name), name, DType::float64, size, device, core::Access::write));
}

void Viewer::release() {
  trail_.rewind();
  alive_.clear();
  shapes_.clear();
}

void reach(TensorView& view, nb::handle tensor, Device gpu) {
  if (gpu.is_cuda() && !view.device.is_cuda()) {
    const nb::object shard =
        kind_of_type(tensor.type()) == Kind::sharded ? local_of(tensor) : nb::borrow(tensor);
    view.device = view.size == 0 || shard.attr(key_for("is_pinned"))().is(Py_True) ? gpu : view.device;
  }
}

nb::object borrowed_vector(const TensorView& view) {
  const bool cuda = view.device.is_cuda();
  return nb::ndarray<nb::pytorch>(view.data, {static_cast<std::size_t>(view.size)}, nb::handle(), {},
                                  view.dtype == DType::float64 ? nb::dtype<double>() : nb::dtype<float>(),
                                  cuda ? nb::device::cuda::value : nb::device::cpu::value,
                                  cuda ? view.device.index : 0)
      .cast(nb::rv_policy::reference);
}

nb::object local_of(nb::handle sharded) {
  static const nb::handle local = interned("_local_tensor");
  return nb::getattr(sharded, local);
}

nb::object spec_of(nb::handle sharded) {
  static const nb::handle spec = interned("_spec");
  return nb::getattr(sharded, spec);
}

bool has_lazy_sign(nb::handle tensor, bool complex) {
  return torch().is_neg(tensor).is(Py_True) || (complex && torch().is_conj(tensor).is(Py_True));
}

}  // namespace thalweg::python
