// The steps of FP8 quantization, as in quant/triton/steps.py, and with the same results.
// Constants: those of `quant_constants`.
#pragma once

INLINE float dynamic_scale(float amax) {
  float scale = __fadd_rn(__fdiv_rn(amax, QUANT_DIVISOR), QUANT_SCALE_OFFSET);
  scale = fmaxf(scale, QUANT_SCALE_MIN);
  if (QUANT_HAS_SCALE_MAX) scale = fminf(scale, QUANT_SCALE_MAX);
  scale = fmaxf(rounded_to<QuantScale>(scale), QUANT_SCALE_FLOOR);
  return amax == amax ? scale : amax;
}

// clamp(x / scale). The cast to FP8 that follows saturates by itself.
// Unless MAY_CLIP, the scale is known to cover x. If IS_16_BIT, x is such a number.
template <bool MAY_CLIP, bool IS_16_BIT = false> struct Scaler {
  // For every 16-bit x, a reciprocal in two parts gives the code of a true division. Both parts are
  // positive, so that a zero keeps its sign, and the divisor keeps the second from underflowing.
  static constexpr bool SPLITS = IS_16_BIT && !MAY_CLIP && !QUANT_INVERSE && QUANT_DIVISOR >= 128;
  float scale, reciprocal, low;

  INLINE explicit Scaler(float scale) : scale(scale) {
    reciprocal = SPLITS ? __frcp_rd(scale) : __frcp_rn(scale);
    low = fmaf(-scale, reciprocal, 1.0f) * __int_as_float(__float_as_int(reciprocal) + 1);
  }

  INLINE float operator()(float x) const {
    float y = SPLITS ? fmaf(x, reciprocal, x * low) : x * (QUANT_INVERSE ? scale : reciprocal);
    if (!QUANT_INVERSE && !SPLITS) {
      // One Newton step makes the product round as a true division would. The clamp keeps
      // infinities from turning into NaN in that step.
      if (MAY_CLIP) asm("min.NaN.xorsign.abs.f32 %0, %0, %1;" : "+f"(y) : "f"(1e6f));
      y = fmaf(fmaf(y, scale, -x), -reciprocal, y);
    }
    return QUANT_BOUNDS ? min_nan(max_nan(y, QUANT_LOW), QUANT_HIGH) : y;
  }
};

// Scales attention's output in place, and returns the scale. A dynamic one spans these values in
// LANES neighbouring lanes. Rounding to the model dtype first gives the unfused ops' codes.
template <int LANES, int N> INLINE float quantize_output(float (&values)[N], float static_scale) {
  float amax = 0.0f;
  UNROLL
  for (float& x : values) amax = max_nan(amax, fabsf(x = rounded_to<Model>(x)));
  const float scale =
      QUANT_STATIC ? static_scale : dynamic_scale(across_lanes<1, LANES>(amax, MaxNan()));
  const Scaler<QUANT_STATIC || QUANT_HAS_SCALE_MAX> scaled(scale);
  UNROLL
  for (float& x : values) x = scaled(x);
  return scale;
}
