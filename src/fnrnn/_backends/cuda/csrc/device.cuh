// What the kernel needs of a GPU besides barriers and shuffles. NVRTC has no headers, so these are
// single instructions. A build for the host supplies its own.
#if defined(__CUDA_ARCH__)

__device__ inline void* shared_memory() {
  extern __shared__ float4 memory[];
  return memory;
}

// Starts a copy from global to shared memory, which takes no register and stalls nothing. The
// condition is a predicate, since nothing is scheduled across a branch.
template <int kBytes>
__device__ inline void start_copy(bool wanted, void* to, const void* from) {
  const unsigned address = static_cast<unsigned>(__cvta_generic_to_shared(to));
  asm volatile(
      "{ .reg .pred p; setp.ne.u32 p, %0, 0; @p cp.async.ca.shared.global [%1], [%2], %3; }" ::"r"(
          unsigned{wanted}),
      "r"(address), "l"(from), "n"(kBytes)
      : "memory");
}

// Makes a group of the copies that this thread has started since the last group.
__device__ inline void close_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all of this thread's groups but the last `kPending`.
template <int kPending>
__device__ inline void await_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

// Within one unit in the last place. A correctly rounded quotient would branch.
__device__ inline float reciprocal(float x) {
  float result;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

__device__ inline unsigned short bfloat16_bits(float x) {
  unsigned short bits;
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(x));
  return bits;
}

__device__ inline unsigned short float16_bits(float x) {
  unsigned short bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x));
  return bits;
}

__device__ inline float from_float16_bits(unsigned short bits) {
  float x;
  asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
  return x;
}

#endif

using Index = long long;

struct Bfloat16 {
  unsigned short bits;
};

struct Float16 {
  unsigned short bits;
};

__device__ inline void store(float* to, float x) { *to = x; }
__device__ inline void store(Bfloat16* to, float x) { to->bits = bfloat16_bits(x); }
__device__ inline void store(Float16* to, float x) { to->bits = float16_bits(x); }

__device__ inline float nearest_bfloat16(float x) {
  return __uint_as_float(unsigned{bfloat16_bits(x)} << 16);
}
__device__ inline float nearest_float16(float x) { return from_float16_bits(float16_bits(x)); }

// `__expf` loses about |x| units in the last place, which matters only where the result is tiny.
__device__ inline float logistic(float x) { return reciprocal(1.0f + __expf(-x)); }
