#include "thalweg/scalar.hpp"

#include "formats/half.hpp"

namespace thalweg {

template <DType Type>
using Half = std::conditional_t<Type == DType::bfloat16, formats::Bf16, formats::Fp16>;

template <DType Type>
HalfFloat<Type>::HalfFloat(double value) : bits(formats::nearest<Half<Type>>(value)) {}

template <DType Type>
HalfFloat<Type>::operator float() const {
  return formats::widen<Half<Type>>(bits);
}

template struct HalfFloat<DType::bfloat16>;
template struct HalfFloat<DType::float16>;

}  // namespace thalweg
