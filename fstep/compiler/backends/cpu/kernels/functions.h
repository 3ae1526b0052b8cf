// exp, tanh and erf of fp32 vectors, to within 3 units in the last place. ATen's are calls into a
// library, around which a loop has to put all of its registers aside.

namespace inlined {

using Floats = at::vec::Vectorized<float>;
using Integers = at::vec::Vectorized<int32_t>;

#define INLINE __attribute__((always_inline)) inline

template <typename... Rest>
INLINE Floats polynomial(Floats x, Floats highest, float next, Rest... rest) {
  const Floats sum = at::vec::fmadd(highest, x, Floats(next));
  if constexpr (sizeof...(rest) == 0) return sum;
  else return polynomial(x, sum, rest...);
}

// exp(x) = 2**n * (1 + rest).
struct Exponential {
  Integers n;
  Floats rest;

  INLINE Exponential(Floats x) {
    const Floats shift(12582912.0f);  // Adding 1.5 * 2**23 leaves an integer in the low bits.
    const Floats shifted = at::vec::fmadd(x, Floats(1.44269504f), shift), whole = shifted - shift;
    n = at::vec::cast<int32_t>(shifted) - at::vec::cast<int32_t>(shift);
    // log(2) in two parts, of which the first has an exact product.
    Floats r = at::vec::fmadd(whole, Floats(-0.693359375f), x);
    r = at::vec::fmadd(whole, Floats(2.12194440e-4f), r);
    const Floats series = polynomial(r, Floats(1 / 5040.f), 1 / 720.f, 1 / 120.f, 1 / 24.f, 1 / 6.f, .5f);
    rest = at::vec::fmadd(series, r * r, r);
  }
};

INLINE Floats power_of_two(Integers n) {
  return at::vec::cast<float>((n + Integers(127)) << Integers(23));
}

// For x from -20 to 20.
INLINE Floats expm1(Floats x) {
  const Exponential e(x);
  const Floats scale = power_of_two(e.n);
  return at::vec::fmadd(e.rest, scale, scale - Floats(1));
}

INLINE Floats with_sign_of(Floats x, Floats value) { return value.abs() | (x & Floats(-0.0f)); }

INLINE Floats exp(Floats x) {
  const Floats vanishes = x < Floats(-104);  // Some CPUs are slow to underflow.
  const Exponential e(at::vec::clamp_max(Floats::blendv(x, Floats(0), vanishes), Floats(89)));
  const Integers half = e.n >> Integers(1);  // 2**n itself may be out of range.
  const Floats scale = power_of_two(half);
  const Floats result = at::vec::fmadd(e.rest, scale, scale) * power_of_two(e.n - half);
  return Floats::blendv(result, Floats(0), vanishes);
}

INLINE Floats tanh(Floats x) {
  const Floats e = expm1(at::vec::clamp_max(x.abs(), Floats(10)) * Floats(2));
  return with_sign_of(x, e / (e + Floats(2)));
}

// The polynomial is a minimax fit to log(1 - erf(a)) / a, weighted by its share in the result.
INLINE Floats erf(Floats x) {
  const Floats a = at::vec::clamp_max(x.abs(), Floats(4));
  const Floats slope = polynomial(a, Floats(-4.07078471e-05f), 0.000380999968f, -0.00125174446f,
                                  -0.000205719402f, 0.0193217187f, -0.102814412f, -0.636616497f,
                                  -1.12837921f);
  return with_sign_of(x, expm1(a * slope));
}

// Any other kind of vector keeps ATen's.
template <typename V> INLINE V exp(const V& x) { return x.exp(); }
template <typename V> INLINE V tanh(const V& x) { return x.tanh(); }
template <typename V> INLINE V erf(const V& x) { return x.erf(); }

// ATen fills a mask entry by entry, and its load as a vector then waits for all those stores.
using Mask = at::vec::VecMask<float, 1>;

INLINE Mask mask(const bool* entries, int64_t count = Mask::size()) {
  bool padded[Mask::size()] = {};
  if (count != Mask::size()) entries = (bool*)std::memcpy(padded, entries, count);
#ifdef CPU_CAPABILITY_AVX512
  const Integers bits = _mm512_cvtepu8_epi32(_mm_loadu_si128((const __m128i*)entries));
#else
  const Integers bits = _mm256_cvtepu8_epi32(_mm_loadl_epi64((const __m128i*)entries));
#endif
  return at::vec::cast<float>(bits > Integers(0));
}

}  // namespace inlined
