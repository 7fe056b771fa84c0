// Shows the GPU's headers to clang-tidy, which cannot read CUDA's own. See .ci/tidy.

#include "cuda/device/standard.hpp"

// NOLINTBEGIN(bugprone-reserved-identifier)
#define __shared__ static
#define __noinline__

struct Index {
  unsigned x;
};
extern const Index threadIdx, blockIdx;

extern "C" {
void* memcpy(void*, const void*, std::size_t);
double pow(double, double);
double exp(double);
double log(double);
double sqrt(double);
double fabs(double);
double fma(double, double, double);
double copysign(double, double);
float sqrtf(float);
float fabsf(float);
float fmaxf(float, float);
float fmaf(float, float, float);
}

bool __isGlobal(const void*) __attribute__((const));
std::size_t __cvta_generic_to_global(const void*);
void __syncthreads();
void __syncwarp();
int __popc(unsigned);
unsigned __ballot_sync(unsigned, bool);
template <class T>
T __shfl_xor_sync(unsigned, T, int);
unsigned __byte_perm(unsigned, unsigned, unsigned);
unsigned __vadd2(unsigned, unsigned);
unsigned __vmins2(unsigned, unsigned);
unsigned __vminu2(unsigned, unsigned);
unsigned __vmaxs2(unsigned, unsigned);
unsigned __vmaxu2(unsigned, unsigned);
// NOLINTEND(bugprone-reserved-identifier)

#include "cuda/device/convert.hpp"
#include "cuda/device/pass.hpp"
#include "cuda/device/prologue.hpp"
#include "cuda/device/reduction.hpp"
#include "cuda/device/sums.hpp"

namespace thalweg::cuda {

constexpr Variant narrow{5,
                         DType::bfloat16,
                         DType::bfloat16,
                         Format::remainder8,
                         {Format::signed8, Format::positive8},
                         true,
                         8,
                         8,
                         9,
                         3};
constexpr Variant strided{
    5,   DType::float32, DType::float16, Format::none, {Format::float32, Format::bfloat16}, false, 4, 1, 0, 0,
    true};

constexpr Variant by_row{-1,
                         DType::bfloat16,
                         DType::bfloat16,
                         Format::remainder16,
                         {Format::float32, Format::float32},
                         false,
                         16,
                         8,
                         0,
                         0,
                         false,
                         true};

template void pass<narrow>(const PassArguments&);
template void pass<strided>(const PassArguments&);
template void prologue<5, sizeof(Adam)>(const PrologueArguments&);
template void reduce<PhaseVariant{core::Phase::lines, strided}>(const ReductionArguments&);
template void reduce<PhaseVariant{core::Phase::lines, by_row, true}>(const ReductionArguments&);
template void reduce<PhaseVariant{core::Phase::factors, strided}>(const ReductionArguments&);
template void reduce<PhaseVariant{core::Phase::updates, by_row, false, true}>(const ReductionArguments&);
template void reduce<PhaseVariant{core::Phase::distances, narrow, false, true}>(const ReductionArguments&);
template void reduce<PhaseVariant{core::Phase::distances, strided, false, true, true}>(
    const ReductionArguments&);
template void convert<DType::float32, Format::signed8, core::Conversion::encode, 4>(const ConvertArguments&);
template void upload(const SmallUpload&);

}  // namespace thalweg::cuda
