// What a block of threads does in either pass: it takes one direction of one row through all of
// its steps. Blocks never wait for each other, and a step has one barrier.
//
// A sequence is laid out as (outer, steps, inner, directions, features), and a state as (outer,
// inner, directions, parts, units). Every `rows` rows have weights of their own. With a mask,
// `order` has each row's times: those of its `length` true steps, and then the others.

struct alignas(16) Shared {
  // The operands of this step's product and of the next, which a quicker warp may be writing.
  float vectors[2][kVector];
  // The inputs of the next few steps. A step is shorter than a read from global memory.
  float ring[kRing][kSlot];
};

static_assert(sizeof(Shared) + sizeof(float4) * kSharedPieces * kThreads == kSharedBytes);

constexpr int kRestartAt = kSlot - 1;

// One row's part of a sequence that has `kWidth` features in all. A step's address is one
// instruction, and every instruction adds to the time of a step.
template <class T, int kWidth>
struct Stream {
  T* origin;
  __device__ T* at(int position) const { return origin + Index{position} * kWidth; }
};

// A thread's share in copying `kCount` floats of each step into the ring, from `kFirst` on.
template <int kFirst, int kCount, int kWidth>
class Fetcher {
 public:
  __device__ explicit Fetcher(Stream<const float, kWidth> from)
      : from_{from.origin + first_float()} {}

  __device__ void start(bool wanted, int position, float* slot) const {
#pragma unroll
    for (int i = 0; i < kCount; i += kThreads * kFloats) {
      const bool is_inside = i + kThreads * kFloats <= kCount || i + first_float() < kCount;
      start_copy<4 * kFloats>(wanted && is_inside, slot + kFirst + first_float() + i,
                              from_.at(position) + i);
    }
  }

 private:
  static constexpr int kFloats = kFirst % 4 || kCount % 4 ? 1 : 4;  // In one copy.
  __device__ static int first_float() { return threadIdx.x * kFloats; }

  Stream<const float, kWidth> from_;
};

class Block {
 public:
  // With `backward`, it meets the direction's steps last to first.
  __device__ Block(const Arguments& args, bool backward)
      : direction(blockIdx.x % kDirections),
        unit(min(Product::unit(), kHidden - 1)),
        writes(Product::is_first_with_unit() && Product::unit() < kHidden),
        length(args.lengths ? args.lengths[row()] : args.steps),
        args_(args) {
    const bool descends = (direction == 1 || kFirstIsReverse) != backward;
    const int step = args.order ? 1 : args.inner;
    first_ = descends ? (length - 1) * step : 0;
    stride_ = descends ? -step : step;
  }

  // Which of the layer's matrices this block uses.
  __device__ int matrix() const { return row() / args_.rows * kDirections + direction; }

  __device__ static int row() { return blockIdx.x / kDirections; }

  // This thread's unit in the `place`-th `kCount` blocks of units.
  template <int kCount>
  __device__ Units<kCount> read(const float* array, Index place) const {
    Units<kCount> values;
    if (kCount) values.read(array + place * kCount * kHidden + unit);
    return values;
  }

  template <int kCount>
  __device__ void write(float* array, const Units<kCount>& values) const {
    if (kCount) values.write(array + Index{blockIdx.x} * kCount * kHidden + unit);
  }

  // What a restart puts in the state's place.
  __device__ Units<kStates> reset_state() const {
    return kHasResetState ? read<kStates>(args_.reset, blockIdx.x) : Units<kStates>{};
  }

  // This block's part of a sequence with `kSize` features for each of `kSides` directions.
  template <int kSize, int kSides = kDirections, class T>
  __device__ Stream<T, kSize * kSides> stream(T* sequence, int offset = 0) const {
    const int outer = row() / args_.inner, inner = row() % args_.inner;
    const Index origin = Index{outer} * args_.steps * args_.inner + inner;
    return {sequence + (origin * kSides + direction % kSides) * kSize + offset};
  }

  // A function that writes this thread's unit in a sequence of `kCount` blocks, at a position.
  template <int kCount, int kSides = kDirections, class T>
  __device__ auto writer(T* sequence) const {
    const auto to = stream<kCount * kHidden, kSides>(sequence, kCount ? unit : 0);
    return [to](int position, const Units<kCount>& values) { values.write(to.at(position)); };
  }

  template <int kFirst, int kSize, int kSides = kDirections>
  __device__ Fetcher<kFirst, kSize, kSize * kSides> fetcher(const float* sequence) const {
    return Fetcher<kFirst, kSize, kSize * kSides>(stream<kSize, kSides>(sequence));
  }

  // Where the n-th step that this block meets is, in its streams.
  __device__ int position(int n) const {
    if (!args_.order) return first_ + n * stride_;
    return n < length ? ordered(first_ + n * stride_) : 0;
  }

  // Starts copying step n's inputs, if there is such a step.
  template <class... Fetchers>
  __device__ void fetch(int n, const Fetchers&... fetchers) const {
    const int from = position(n);
    (fetchers.start(n < length, from, slot(n)), ...);
    close_copies();
  }

  // Loads the weights, and gives step 0 its inputs and those of `kAhead` more steps.
  template <int kAhead, class Fetch>
  __device__ Product begin(const Fetch& fetch) const {
#pragma unroll 1
    for (int n = 0; n < kRing - 1; ++n) fetch(n);
    // Only real units are ever written, and the rest of a vector must not hold NaN.
    for (int i = threadIdx.x; i < kVector; i += kThreads) vector(0)[i] = vector(1)[i] = 0;
    const float* weights = args_.weights + Index{matrix()} * kPieces * kThreads * 4;
    const Product product(weights, reinterpret_cast<float4*>(&shared() + 1));
    await_copies<kRing - 2 - kAhead>();
    __syncthreads();
    return product;
  }

  // Step n's product and its one barrier, which gives step n + 1 what `begin` gave step 0.
  template <int kAhead, class Fetch>
  __device__ Units<kOutputs> multiply(int n, const Product& product, const Fetch& fetch,
                                      const Units<kOperand>& operand) const {
    if (writes) operand.write(vector(n) + unit);
    await_copies<kRing - 3 - kAhead>();
    __syncthreads();  // Step n's operand is whole, and step n - 1's inputs have been read.
    const Units<kOutputs> results = product.multiply(vector(n));
    fetch(n + kRing - 1);
    return results;
  }

  __device__ float* vector(int n) const { return shared().vectors[n & 1]; }
  __device__ float* slot(int n) const { return shared().ring[static_cast<unsigned>(n) % kRing]; }

  // Whether the state is reset before step n.
  __device__ bool restarts(int n) const { return kHasRestarts && slot(n)[kRestartAt] != 0; }

  // Calls `visit(position)` for each step that the row lacks.
  template <class Visit>
  __device__ void for_padding(const Visit& visit) const {
#pragma unroll 1
    for (int t = length; t < args_.steps; ++t) visit(args_.order ? ordered(t) : t * args_.inner);
  }

  const int direction, unit;
  const bool writes;
  const int length;

 private:
  __device__ int ordered(int index) const {
    return args_.order[Index{row()} * args_.steps + index] * args_.inner;
  }

  __device__ static Shared& shared() { return *static_cast<Shared*>(shared_memory()); }

  const Arguments& args_;
  int first_, stride_;
};
