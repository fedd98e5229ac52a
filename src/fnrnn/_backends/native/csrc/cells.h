// The cells, on a few hidden units. Each mirrors its definition in fnrnn/_cells.
#pragma once

#include "activations.h"

namespace fnrnn::FNRNN_ISA {

// A cell with one state ignores `c`.
template <class V>
struct Units {
  V h, c;
};

// Every cell has
//   kGates, kSaved   how many gates it has, and how many values it saves;
//   kHasC            whether it has a second state, which is then its last saved value;
//   kSplitsGradient  whether `du` differs from `da`;
//   step             the new state, from a = x W_ih' + b_ih, u = h W_hh' + b_hh and the old one;
//   derivative       `da`, `du` if it differs, and the old state's gradient besides that through u.

struct RnnTanh {
  static constexpr const char* kName = "rnn_tanh";
  static constexpr int kGates = 1, kSaved = 0;
  static constexpr bool kHasC = false, kSplitsGradient = false;

  template <class V>
  static FNRNN_INLINE Units<V> step(const V* a, const V* u, Units<V>, Clip, V*) {
    return {tanh(a[0] + u[0]), V{}};
  }

  static FNRNN_INLINE Units<Vec> derivative(const Vec*, Units<Vec>, Vec h, Units<Vec> d, Clip,
                                            Vec* da, Vec*) {
    da[0] = d.h * (1 - h * h);
    return {Vec{}, Vec{}};
  }
};

struct RnnRelu {
  static constexpr const char* kName = "rnn_relu";
  static constexpr int kGates = 1, kSaved = 0;
  static constexpr bool kHasC = false, kSplitsGradient = false;

  template <class V>
  static FNRNN_INLINE Units<V> step(const V* a, const V* u, Units<V>, Clip, V*) {
    return {at_least(a[0] + u[0], 0), V{}};
  }

  static FNRNN_INLINE Units<Vec> derivative(const Vec*, Units<Vec>, Vec h, Units<Vec> d, Clip,
                                            Vec* da, Vec*) {
    da[0] = h <= 0 ? Vec{} : d.h;
    return {Vec{}, Vec{}};
  }
};

struct Gru {
  static constexpr const char* kName = "gru";
  static constexpr int kGates = 3, kSaved = 4;
  static constexpr bool kHasC = false, kSplitsGradient = true;

  template <class V>
  static FNRNN_INLINE Units<V> step(const V* a, const V* u, Units<V> before, Clip, V* saved) {
    const V r = saved[0] = sigmoid(a[0] + u[0]);
    const V z = saved[1] = sigmoid(a[1] + u[1]);
    const V n = saved[2] = tanh(a[2] + r * u[2]);
    saved[3] = u[2];
    return {n + z * (before.h - n), V{}};
  }

  static FNRNN_INLINE Units<Vec> derivative(const Vec* saved, Units<Vec> before, Vec, Units<Vec> d,
                                            Clip, Vec* da, Vec* du) {
    const Vec r = saved[0], z = saved[1], n = saved[2], u_n = saved[3];
    da[2] = d.h * (1 - z) * (1 - n * n);
    du[2] = da[2] * r;
    da[1] = du[1] = d.h * (before.h - n) * z * (1 - z);
    da[0] = du[0] = du[2] * u_n * (1 - r);
    return {d.h * z, Vec{}};
  }
};

struct Lstm {
  static constexpr const char* kName = "lstm";
  static constexpr int kGates = 4, kSaved = 5;
  static constexpr bool kHasC = true, kSplitsGradient = false;

  template <class V>
  static FNRNN_INLINE Units<V> step(const V* a, const V* u, Units<V> before, Clip clip, V* saved) {
    const V i = saved[0] = sigmoid(a[0] + u[0]);
    const V f = saved[1] = sigmoid(a[1] + u[1]);
    const V g = saved[2] = tanh(a[2] + u[2]);
    const V o = saved[3] = sigmoid(a[3] + u[3]);
    const V c = saved[4] = clamp(f * before.c + i * g, clip.low, clip.high);
    return {o * tanh(c), c};
  }

  static FNRNN_INLINE Units<Vec> derivative(const Vec* saved, Units<Vec> before, Vec, Units<Vec> d,
                                            Clip clip, Vec* da, Vec*) {
    const Vec i = saved[0], f = saved[1], g = saved[2], o = saved[3];
    const Vec squashed = tanh(from_parts<1>([&](int) { return saved[4]; })).part[0];
    const Vec unclipped = f * before.c + i * g;
    const auto clipped = (unclipped < clip.low) | (unclipped > clip.high);
    const Vec dc = clipped ? Vec{} : d.c + d.h * o * (1 - squashed * squashed);
    da[0] = dc * g * i * (1 - i);
    da[1] = dc * before.c * f * (1 - f);
    da[2] = dc * i * (1 - g * g);
    da[3] = d.h * squashed * o * (1 - o);
    return {Vec{}, dc * f};
  }
};

}  // namespace fnrnn::FNRNN_ISA
