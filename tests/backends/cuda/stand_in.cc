// A stand-in for CUDA's driver, which runs the kernel's build for the host with a fiber for each
// thread. It is compiled against cuda.h, so its names, types and constants are the driver's.
//
// It is not instrumented. ThreadSanitizer is told of each fiber and each barrier, and of nothing
// else, so only what orders memory on a GPU orders it here.
#include <cuda.h>
#include <dlfcn.h>
#include <ucontext.h>

#include <algorithm>
#include <cstring>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <utility>
#include <vector>

#include "xla/ffi/api/c_api.h"

extern "C" {
[[gnu::weak]] void __asan_init();
[[gnu::weak]] void* __tsan_get_current_fiber();
[[gnu::weak]] void* __tsan_create_fiber(unsigned flags);
[[gnu::weak]] void __tsan_destroy_fiber(void* fiber);
[[gnu::weak]] void __tsan_switch_to_fiber(void* fiber, unsigned flags);
[[gnu::weak]] void __tsan_acquire(void* address);
[[gnu::weak]] void __tsan_release(void* address);

unsigned threadIdx, blockIdx;

// For the tests to set and read.
XLA_FFI_Handler* stand_in_handler;
int stand_in_device, stand_in_launch_error, stand_in_modules;
}

struct CUctx_st {};
struct CUstream_st {
  CUctx_st context;
};
struct CUmod_st {
  void* library;
  CUcontext context;
};
struct CUfunc_st {
  void (*entry)(void*);
  CUcontext context;
  unsigned most_shared_bytes = 48 << 10;
};

namespace {

constexpr unsigned kWarp = 32, kStackBytes = 64 << 10;
constexpr int kMostSharedBytes = 99 << 10;  // Of compute capability 8.6 and 8.9, which have least.

enum class Stop { kShuffle, kBarrier, kEnd };

struct Fiber {
  ucontext_t context;
  void* registers[5];
  bool has_started;
  void* sanitizer;
  Stop stop;
  float sent, received;
  int bit;
};

CUstream_st streams[2];
thread_local std::vector<CUcontext> contexts;

// The block that is running.
Fiber scheduler, fibers[1024];
void (*entry)(void*);
void *parameter, *shared;
// Barriers take turns with two marks, so that reaching one says nothing about the one before.
char barrier_marks[2], start_mark, end_mark;
unsigned barriers;

void acquire(char& mark) { __tsan_acquire ? __tsan_acquire(&mark) : void(); }
void release(char& mark) { __tsan_release ? __tsan_release(&mark) : void(); }

[[gnu::noinline]] void resume(Fiber& fiber) {
  if (std::exchange(fiber.has_started, true)) __builtin_longjmp(fiber.registers, 1);
  setcontext(&fiber.context);
}

[[gnu::noinline]] void pass(Fiber& from, Fiber& to) {
  // swapcontext makes a system call, which takes most of a test's time. The sanitizers need it.
  if (!__tsan_switch_to_fiber && !__asan_init) {
    from.has_started = true;
    if (!__builtin_setjmp(from.registers)) resume(to);
    return;
  }
  constexpr unsigned kOrdersNothing = 1;
  if (__tsan_switch_to_fiber) __tsan_switch_to_fiber(to.sanitizer, kOrdersNothing);
  swapcontext(&from.context, &to.context);
}

void stop_at(Stop stop) {
  fibers[threadIdx].stop = stop;
  pass(fibers[threadIdx], scheduler);
}

void run_thread() {
  acquire(start_mark);
  entry(parameter);
  release(end_mark);
  stop_at(Stop::kEnd);
}

[[gnu::noinline]] void prepare(Fiber& fiber, char* stack) {
  fiber.has_started = false;
  getcontext(&fiber.context);
  fiber.context.uc_stack.ss_sp = stack;
  fiber.context.uc_stack.ss_size = kStackBytes;
  makecontext(&fiber.context, run_thread, 0);
  if (__tsan_create_fiber) fiber.sanitizer = __tsan_create_fiber(0);
}

bool agree(const Fiber* first, unsigned count) {
  return std::all_of(first, first + count, [&](const Fiber& f) { return f.stop == first->stop; });
}

// Each warp runs as far ahead of the others as it may. Fails if threads stop at different things.
bool run_warps(unsigned threads) {
  do {
    for (unsigned first = 0; first < threads; first += kWarp) {
      Fiber* warp = fibers + first;
      do {
        for (threadIdx = first; threadIdx < first + kWarp; ++threadIdx) {
          pass(scheduler, fibers[threadIdx]);
        }
        if (!agree(warp, kWarp)) return false;
        for (unsigned i = 0; i < kWarp; ++i) warp[i].received = warp[i ^ warp[i].bit].sent;
      } while (warp->stop == Stop::kShuffle);
    }
    if (!agree(fibers, threads)) return false;
    ++barriers;
  } while (fibers->stop == Stop::kBarrier);
  return true;
}

// An allocation of its own exact size. All ones is NaN, which shows if it is read before a write.
std::unique_ptr<char[]> allocate(std::size_t bytes) {
  std::unique_ptr<char[]> memory(new char[bytes]);
  std::memset(memory.get(), 0xff, bytes);
  return memory;
}

bool run_block(unsigned threads, unsigned shared_bytes) {
  static char stacks[1024][kStackBytes];
  const auto memory = allocate(shared_bytes);
  shared = memory.get();
  if (__tsan_create_fiber) scheduler.sanitizer = __tsan_get_current_fiber();
  for (unsigned i = 0; i < threads; ++i) prepare(fibers[i], stacks[i]);
  release(start_mark);
  const bool agreed = run_warps(threads);
  acquire(end_mark);
  for (unsigned i = 0; __tsan_destroy_fiber && i < threads; ++i) {
    __tsan_destroy_fiber(fibers[i].sanitizer);
  }
  return agreed;
}

std::size_t bytes_of(const XLA_FFI_Buffer& buffer) {
  const bool is_half =
      buffer.dtype == XLA_FFI_DataType_BF16 || buffer.dtype == XLA_FFI_DataType_F16;
  std::size_t bytes = is_half ? 2 : 4;
  for (int i = 0; i < buffer.rank; ++i) bytes *= buffer.dims[i];
  return bytes;
}

}  // namespace

extern "C" {

void* shared_memory() { return shared; }

void __syncthreads() {
  char& mark = barrier_marks[barriers % 2];
  release(mark);
  stop_at(Stop::kBarrier);
  acquire(mark);
}

float __shfl_xor_sync(unsigned mask, float value, int bit) {
  if (mask != ~0u || bit < 1 || bit >= static_cast<int>(kWarp)) abort();
  Fiber& own = fibers[threadIdx];
  own.sent = value;
  own.bit = bit;
  stop_at(Stop::kShuffle);
  return own.received;
}

// A handler for XLA's CPU back end. It calls the real one with a stream, and with each buffer in
// "device" memory.
XLA_FFI_Error* stand_in_call(XLA_FFI_CallFrame* frame) {
  if (frame->extension_start) return stand_in_handler(frame);  // A question about the handler.
  XLA_FFI_Api api = *frame->api;
  api.XLA_FFI_Stream_Get = [](XLA_FFI_Stream_Get_Args* args) -> XLA_FFI_Error* {
    args->stream = &streams[stand_in_device];
    return nullptr;
  };
  std::map<void*, std::unique_ptr<char[]>> device;
  std::deque<XLA_FFI_Buffer> buffers;
  const auto move = [&](void** list, int64_t count, bool copies) {
    std::vector<void*> moved;
    for (int64_t i = 0; i < count; ++i) {
      XLA_FFI_Buffer& buffer = buffers.emplace_back(*static_cast<XLA_FFI_Buffer*>(list[i]));
      auto& memory = device[buffer.data];
      if (!memory) memory = allocate(bytes_of(buffer));
      if (copies) std::memcpy(memory.get(), buffer.data, bytes_of(buffer));
      buffer.data = memory.get();
      moved.push_back(&buffer);
    }
    return moved;
  };
  auto arguments = move(frame->args.args, frame->args.size, true);
  auto results = move(frame->rets.rets, frame->rets.size, false);
  XLA_FFI_CallFrame inner = *frame;
  inner.api = &api;
  inner.args.args = arguments.data();
  inner.rets.rets = results.data();
  XLA_FFI_Error* error = stand_in_handler(&inner);
  if (!contexts.empty()) abort();
  for (int64_t i = 0; i < frame->rets.size; ++i) {
    const auto& result = *static_cast<XLA_FFI_Buffer*>(frame->rets.rets[i]);
    std::memcpy(result.data, device[result.data].get(), bytes_of(result));
  }
  return error;
}

CUresult cuGetErrorString(CUresult error, const char** text) {
  *text = error == CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES ? "too many resources requested" : nullptr;
  return *text ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuStreamGetCtx(CUstream stream, CUcontext* context) {
  *context = &stream->context;
  return CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent(CUcontext context) {
  contexts.push_back(context);
  return CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent(CUcontext* context) {
  if (contexts.empty()) return CUDA_ERROR_INVALID_CONTEXT;
  *context = contexts.back();
  contexts.pop_back();
  return CUDA_SUCCESS;
}

// The image is the path of a build for the host.
CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  if (contexts.empty()) return CUDA_ERROR_INVALID_CONTEXT;
  void* library = dlopen(static_cast<const char*>(image), RTLD_NOW);
  if (!library) return CUDA_ERROR_INVALID_IMAGE;
  ++stand_in_modules;
  *module = new CUmod_st{library, contexts.back()};
  return CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  void* symbol = dlsym(module->library, (std::string(name) + "_on_host").c_str());
  if (!symbol) return CUDA_ERROR_NOT_FOUND;
  *function = new CUfunc_st{reinterpret_cast<void (*)(void*)>(symbol), module->context};
  return CUDA_SUCCESS;
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) {
  if (attribute != CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES || value > kMostSharedBytes) {
    return CUDA_ERROR_INVALID_VALUE;
  }
  function->most_shared_bytes = value;
  return CUDA_SUCCESS;
}

CUresult cuLaunchKernel(CUfunction function, unsigned blocks, unsigned blocks_y, unsigned blocks_z,
                        unsigned threads, unsigned threads_y, unsigned threads_z,
                        unsigned shared_bytes, CUstream stream, void** parameters, void** extra) {
  if (stand_in_launch_error) return static_cast<CUresult>(stand_in_launch_error);
  if (contexts.empty() || contexts.back() != &stream->context) return CUDA_ERROR_INVALID_CONTEXT;
  if (function->context != &stream->context) return CUDA_ERROR_INVALID_HANDLE;
  if (blocks_y * blocks_z * threads_y * threads_z != 1 || !blocks || !threads || threads > 1024 ||
      threads % kWarp || shared_bytes > function->most_shared_bytes || extra) {
    return CUDA_ERROR_INVALID_VALUE;
  }
  static std::mutex one_at_a_time;
  const std::lock_guard lock(one_at_a_time);
  entry = function->entry;
  parameter = parameters[0];
  for (blockIdx = 0; blockIdx < blocks; ++blockIdx) {
    if (!run_block(threads, shared_bytes)) return CUDA_ERROR_LAUNCH_FAILED;
  }
  return CUDA_SUCCESS;
}
}
