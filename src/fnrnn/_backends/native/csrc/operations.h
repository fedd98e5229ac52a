// The instruction set. The plain names are those of _program/elementwise.py. One such as `mul_add`
// is several of them in a row, and has an entry in fusions.py.
#pragma once

#include "cells.h"
#include "functions.h"
#include "instructions.h"
#include "matrices.h"
#include "pairs.h"

namespace fnrnn::FNRNN_ISA {

// `a`, `b` and `c` are the arguments: single vectors, or with CHAINED several, for a long chain of
// dependent instructions.
#define FNRNN_OPERATION(name, count, widest, ...)                                           \
  Signature {                                                                               \
    name, 1, count, [](const Operation& op, Index entry, Range rows, Range units) {         \
      elementwise<count, widest>(op, entry, rows, units,                                    \
                                 [](auto* y, const auto* x) FNRNN_LAMBDA { __VA_ARGS__; }); \
    }                                                                                       \
  }
#define FNRNN_NAMED(count, part) \
  [[maybe_unused]] const auto &a = x[0] part, &b = x[count > 1] part, &c = x[count - 1] part
#define FNRNN_BY_PART(name, count, widest, ...)                      \
  FNRNN_OPERATION(                                                   \
      name, count, widest, int i = 0; for (Vec & result : y->part) { \
        FNRNN_NAMED(count, .part[i]);                                \
        result = __VA_ARGS__, ++i;                                   \
      })
#define FNRNN_QUICK(name, count, ...) FNRNN_BY_PART(name, count, 2, __VA_ARGS__)
#define FNRNN_SLOW(name, count, ...) FNRNN_BY_PART(name, count, 1, __VA_ARGS__)
#define FNRNN_CHAINED(name, count, ...) \
  FNRNN_OPERATION(name, count, 4, FNRNN_NAMED(count, ); *y = __VA_ARGS__)
#define FNRNN_LIBRARY(name, count, ...) \
  FNRNN_SLOW(#name, count, by_lane([](auto... v) { return std::name(v...); }, __VA_ARGS__))

// An instruction of matrices.h, with the axes of its result and then of its arguments.
template <class... Arguments>
constexpr Signature shaped(const char* name, decltype(Operation::run) run, Axes result,
                           Arguments... arguments) {
  return {name, 1, sizeof...(arguments), run, nullptr, {result, arguments...}};
}

#define FNRNN_SHAPED(name, method, result, function, ...)       \
  shaped(                                                       \
      name,                                                     \
      [](const Operation& op, Index entry, Range rows, Range) { \
        method<__VA_ARGS__>(op, entry, rows, function);         \
      },                                                        \
      result, __VA_ARGS__)
#define FNRNN_SPREADING(name, function, ...) \
  FNRNN_SHAPED(name, spreading, kAllAxes, function, __VA_ARGS__)
#define FNRNN_ACROSS(name, function, ...) \
  FNRNN_SHAPED(name, across_groups, kWidthStride, function, __VA_ARGS__)

constexpr auto kCopy = [](const auto& a) FNRNN_LAMBDA { return a; };
constexpr auto kAdd = [](const auto& a, const auto& b) FNRNN_LAMBDA { return a + b; };
constexpr auto kMultiply = [](const auto& a, const auto& b) FNRNN_LAMBDA { return a * b; };
constexpr auto kMaximum = [](const auto& a, const auto& b) FNRNN_LAMBDA { return maximum(a, b); };
constexpr auto kMultiplyAdd = [](const auto& a, const auto& b, const auto& c)
                                  FNRNN_LAMBDA { return a * b + c; };

// The operands of the whole cells' instructions, with the results first.
constexpr Layout side_by_side(Index parts) { return {Layout::kSideBySide, parts}; }
constexpr Layout kPart = side_by_side(1);
constexpr Layout kGruGates{Layout::kInterleaved, 3}, kLstmGates{Layout::kInterleaved, 4};
constexpr Layout kClipBound{Layout::kConstantOnly, 1}, kTermOrZero{Layout::kPartOrConstant, 1};

// h', [the residuals]; the input's product, the state's product, h.
constexpr Layout kGruStep[] = {kPart, kGruGates, kGruGates, kPart};
constexpr Layout kGruStepSaving[] = {kPart, side_by_side(4), kGruGates, kGruGates, kPart};
// The gradients of both products and of h; two terms of the gradient of h', h, the residuals.
constexpr Layout kGruDerivative[] = {side_by_side(3), side_by_side(3), kPart,          kPart,
                                     kTermOrZero,     kPart,           side_by_side(4)};
// h', c', [the residuals]; the input's product, the state's product, c, the bounds on c'.
constexpr Layout kLstmStep[] = {kPart, kPart,      kLstmGates, kLstmGates,
                                kPart, kClipBound, kClipBound};
constexpr Layout kLstmStepSaving[] = {kPart,      kPart, side_by_side(4), kLstmGates,
                                      kLstmGates, kPart, kClipBound,      kClipBound};
// The gradients of the products and of c; two terms of the gradient of h', that of c', c, the
// residuals with c', the bounds on c'.
constexpr Layout kLstmDerivative[] = {side_by_side(4), kPart,      kPart,
                                      kTermOrZero,     kPart,      kPart,
                                      side_by_side(5), kClipBound, kClipBound};

constexpr Signature kOperations[] = {
    FNRNN_QUICK("copy", 1, a),
    FNRNN_QUICK("add", 2, a + b),
    FNRNN_QUICK("sub", 2, a - b),
    FNRNN_QUICK("mul", 2, (a * b)),
    FNRNN_QUICK("div", 2, a / b),
    FNRNN_QUICK("neg", 1, -a),
    FNRNN_QUICK("max", 2, maximum(a, b)),
    FNRNN_QUICK("min", 2, minimum(a, b)),
    FNRNN_QUICK("lt", 2, a < b ? splat(1) : Vec{}),
    FNRNN_QUICK("le", 2, a <= b ? splat(1) : Vec{}),
    FNRNN_QUICK("eq", 2, a == b ? splat(1) : Vec{}),
    FNRNN_QUICK("ne", 2, a != b ? splat(1) : Vec{}),
    FNRNN_QUICK("select", 3, a != 0 ? b : c),
    FNRNN_QUICK("abs", 1, magnitude(a)),
    FNRNN_QUICK("mul_add", 3, (a * b) + c),
    FNRNN_QUICK("mul_sub", 3, (a * b) - c),
    FNRNN_QUICK("mul_rsub", 3, c - a * b),
    FNRNN_QUICK("mul_mul", 3, (a * b * c)),
    FNRNN_QUICK("add_add", 3, a + b + c),
    FNRNN_QUICK("add_mul", 3, (a + b) * c),
    FNRNN_QUICK("sub_mul", 3, (a - b) * c),
    FNRNN_QUICK("d_logistic", 2, (a * b) * (1 - b)),
    FNRNN_QUICK("d_tanh", 2, (1 - b * b) * a),
    FNRNN_QUICK("mul_d_logistic", 3, (a * b * c) * (1 - c)),
    FNRNN_QUICK("mul_d_tanh", 3, (1 - c * c) * (a * b)),
    FNRNN_QUICK("add_d_tanh", 3, (1 - c * c) * (a + b)),
    FNRNN_CHAINED("logistic", 1, sigmoid(a)),
    FNRNN_CHAINED("tanh", 1, tanh(a)),
    FNRNN_CHAINED("exp", 1, exp(a)),
    FNRNN_CHAINED("add_logistic", 2, sigmoid(a + b)),
    FNRNN_CHAINED("add_tanh", 2, tanh(a + b)),
    FNRNN_CHAINED("add_add_logistic", 3, sigmoid(a + b + c)),
    FNRNN_CHAINED("add_add_tanh", 3, tanh(a + b + c)),
    FNRNN_CHAINED("mul_add_tanh", 3, tanh((a * b) + c)),
    FNRNN_CHAINED("tanh_mul", 2, tanh(a) * b),
    FNRNN_CHAINED("sub_exp", 2, exp(a - b)),
    FNRNN_SLOW("gelu", 1, gelu_or_slope<false, false>(wide(a)).part[0]),
    FNRNN_SLOW("gelu_tanh", 1, gelu_or_slope<true, false>(wide(a)).part[0]),
    FNRNN_SLOW("d_gelu", 2, gelu_or_slope<false, true>(wide(b)).part[0] * a),
    FNRNN_SLOW("d_gelu_tanh", 2, gelu_or_slope<true, true>(wide(b)).part[0] * a),
    FNRNN_SLOW("sign", 1, magnitude(a) > 0 ? with_sign(splat(1), a) : a),
    FNRNN_SLOW("rint", 1, nearest(a)),
    FNRNN_QUICK("round_bfloat16", 1, nearest_bfloat16(a)),
    FNRNN_QUICK("round_float16", 1, nearest_float16(a)),
    FNRNN_SLOW("floor", 1, nearest(a) > a ? nearest(a) - 1 : nearest(a)),
    FNRNN_SLOW("sqrt", 1, square_root(a)),
    FNRNN_SLOW("rsqrt", 1, 1 / square_root(a)),
    FNRNN_SLOW("expm1", 1, expm1(a)),
    FNRNN_SLOW("log", 1, log(a)),
    FNRNN_SLOW("log1p", 1, log1p(a)),
    FNRNN_SLOW("sin", 1, sine<false>(a)),
    FNRNN_SLOW("cos", 1, sine<true>(a)),
    FNRNN_SLOW("erf", 1, erf(a)),
    FNRNN_SLOW("erfc", 1, erfc(a)),
    FNRNN_SLOW("rem", 2, by_lane([](float x, float y) { return std::fmod(x, y); }, a, b)),
    FNRNN_LIBRARY(pow, 2, a, b),
    FNRNN_LIBRARY(atan2, 2, a, b),
    FNRNN_LIBRARY(cbrt, 1, a),
    {"gru_step", 1, 3, gru_step<false>, kGruStep},
    {"gru_step_saving", 2, 3, gru_step<true>, kGruStepSaving},
    {"gru_derivative", 3, 4, gru_derivative, kGruDerivative},
    {"lstm_step", 2, 5, lstm_step<false>, kLstmStep},
    {"lstm_step_saving", 3, 5, lstm_step<true>, kLstmStepSaving},
    {"lstm_derivative", 2, 7, lstm_derivative, kLstmDerivative},
    shaped("sum", sum<1>, kWidth, kWidthGroup),
    shaped("mul_sum", sum<2>, kWidth, kWidthGroup, kWidthGroup),
    shaped("largest", largest, kWidth, kWidthGroup),
    shaped("argmax", argmax, kWidth, kWidthGroup),
    shaped("repeat", repeat, kWidthGroup, kWidth),
    shaped("cumsum", cumsum<false>, kWidthGroup, kWidthGroup),
    shaped("reverse_cumsum", cumsum<true>, kWidthGroup, kWidthGroup),
    shaped("take", take, kWidthStride, kGroupStride, kWidth),
    shaped("put", put, kGroupStride, kWidthStride, kWidth),
    FNRNN_SPREADING("tile", kCopy, kWidthStride),
    FNRNN_ACROSS("sum_across", kAdd, kAllAxes),
    FNRNN_ACROSS("largest_across", kMaximum, kAllAxes),
    shaped("argmax_across", argmax_across, kWidthStride, kAllAxes),
    // These read a `repeat` or a `tile` without making it. spreads.py finds them.
    shaped("matrix_vector", along_strides<kAllAxes, kWidthStride>, kWidthGroup, kAllAxes,
           kWidthStride),
    FNRNN_ACROSS("vector_matrix", kAdd, kWidthGroup, kAllAxes),
    FNRNN_ACROSS("mul_sum_across", kAdd, kAllAxes, kAllAxes),
    FNRNN_SPREADING("outer", kMultiply, kWidthGroup, kWidthStride),
    FNRNN_SPREADING("outer_add", kMultiplyAdd, kWidthGroup, kWidthStride, kAllAxes),
    FNRNN_SPREADING("repeat_add", kAdd, kWidthGroup, kAllAxes),
    FNRNN_SPREADING("repeat_mul", kMultiply, kWidthGroup, kAllAxes),
    FNRNN_SPREADING("repeat_mul_add", kMultiplyAdd, kWidthGroup, kAllAxes, kAllAxes),
    FNRNN_SPREADING("tile_add", kAdd, kWidthStride, kAllAxes),
    FNRNN_SPREADING("tile_mul", kMultiply, kWidthStride, kAllAxes),
    FNRNN_SPREADING("tile_mul_add", kMultiplyAdd, kWidthStride, kAllAxes, kAllAxes),
};

}  // namespace fnrnn::FNRNN_ISA
