// What the GPU kernel's source needs in order to build for the host. stand_in.cc runs it.
#pragma once

#include <math.h>
#include <stdlib.h>
#include <string.h>

#define __device__
#define __global__
#define __launch_bounds__(threads, blocks)

struct alignas(16) float4 {
  float x, y, z, w;
};

struct Coordinates {
  unsigned x;
};

extern "C" {
extern Coordinates threadIdx, blockIdx;
void* shared_memory();
void __syncthreads();
float __shfl_xor_sync(unsigned mask, float value, int bit);
}

#define __expf expf
#define rsqrtf(x) (1 / sqrtf(x))
inline int min(int a, int b) { return a < b ? a : b; }
inline float reciprocal(float x) { return 1 / x; }
inline float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }

inline unsigned short float16_bits(float x) {
  return __builtin_bit_cast(unsigned short, static_cast<_Float16>(x));
}

inline float from_float16_bits(unsigned short bits) { return __builtin_bit_cast(_Float16, bits); }

inline unsigned short bfloat16_bits(float x) {
  const unsigned bits = __builtin_bit_cast(unsigned, x);
  return x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

// A thread's copies in flight. Each spoils its destination when it starts and lands as late as it
// may, so a read that is too early and a start that is too early both show.
struct Copies {
  static constexpr unsigned kMost = 256;
  struct {
    void* to;
    const void* from;
    int bytes, group;
  } queue[kMost];
  unsigned started = 0, landed = 0;
  int groups = 0;
};

static Copies* copies_of[1024];

template <int kBytes>
void start_copy(bool wanted, void* to, const void* from) {
  if (!wanted) return;
  Copies& own = *copies_of[threadIdx.x];
  const bool is_aligned =
      (reinterpret_cast<size_t>(to) | reinterpret_cast<size_t>(from)) % kBytes == 0;
  if (!is_aligned || own.started - own.landed == Copies::kMost) abort();
  for (int i = 0; i < kBytes / 4; ++i) static_cast<float*>(to)[i] = NAN;
  own.queue[own.started++ % Copies::kMost] = {to, from, kBytes, own.groups};
}

inline void close_copies() { ++copies_of[threadIdx.x]->groups; }

template <int kPending>
void await_copies() {
  for (Copies& own = *copies_of[threadIdx.x]; own.landed < own.started; ++own.landed) {
    const auto& copy = own.queue[own.landed % Copies::kMost];
    if (copy.group >= own.groups - kPending) return;
    for (int i = 0; i < copy.bytes / 4; ++i) {
      static_cast<float*>(copy.to)[i] = static_cast<const float*>(copy.from)[i];
    }
  }
}

// Follows the kernel's source, and gives the stand-in what a driver reads from the code.
#define FNRNN_HOST_ENTRY(kernel)                                 \
  extern "C" const unsigned parameter_bytes = sizeof(Arguments); \
  extern "C" void kernel##_on_host(void* parameter) {            \
    Copies copies;                                               \
    copies_of[threadIdx.x] = &copies;                            \
    kernel(*static_cast<const Arguments*>(parameter));           \
    if (copies.landed != copies.started) abort();                \
  }
