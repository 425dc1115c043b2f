// The kinds of work that may come before a quant, and the activations among them.
#pragma once

// As in PRODUCERS.
enum Producer { NONE = -1, RMS_NORM, LAYER_NORM, SILU, GELU, GELU_TANH, SIGMOID };

template <int KIND> INLINE float activated(float x) {
  if (KIND == GELU) return 0.5f * x * (1.0f + erff(x * 0.7071067811865476f));
  if (KIND == SIGMOID) return __fdividef(1.0f, 1.0f + fast_exp2(x * -LOG2E));
  // (1 + tanh(y)) / 2 = sigmoid(2y)
  constexpr float SLOPE = -1.5957691216057308f * LOG2E;
  const float slope = KIND == SILU ? -LOG2E : fmaf(x * x, SLOPE * 0.044715f, SLOPE);
  return __fdividef(x, 1.0f + fast_exp2(x * slope));
}
