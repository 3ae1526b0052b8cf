// A mask from torch's CPU generator, MT19937 (Matsumoto and Nishimura, 1998). torch takes its words
// one at a time. Here they come sixteen at a time, with AVX2.

#include <immintrin.h>

namespace twister {

constexpr int N = 624, M = 397;

// What `Generator.get_state` gives.
struct State {
  uint64_t seed;
  int32_t left, is_seeded;  // `left` is one more than the words that remain.
  uint64_t next, words[N];
  char cached_normals[40];
};

// Eight words. The functions below serve for these and for a single one.
using Words = uint32_t __attribute__((vector_size(32)));

template <typename Word>
void twist(uint32_t* word, const uint32_t* neighbour, const uint32_t* far) {
  Word a, b, c;
  std::memcpy(&a, word, sizeof a), std::memcpy(&b, neighbour, sizeof a), std::memcpy(&c, far, sizeof a);
  a = c ^ (((a & 0x80000000u) | (b & 0x7FFFFFFFu)) >> 1) ^ (-(b & 1u) & 0x9908B0DFu);
  std::memcpy(word, &a, sizeof a);
}

inline void renew(uint32_t* w) {
  int i = 0;
  for (; i + 8 <= N - M; i += 8) twist<Words>(w + i, w + i + 1, w + i + M);
  for (; i < N - M; i++) twist<uint32_t>(w + i, w + i + 1, w + i + M);
  for (; i + 8 < N; i += 8) twist<Words>(w + i, w + i + 1, w + i + M - N);
  for (; i < N; i++) twist<uint32_t>(w + i, w + (i + 1) % N, w + i + M - N);
}

template <typename Word>
Word tempered(Word y) {
  y ^= y >> 11;
  y ^= (y << 7) & 0x9D2C5680u;
  y ^= (y << 15) & 0xEFC60000u;
  return y ^ (y >> 18);
}

constexpr uint32_t HIGH = 0x1FFFFF;  // The bits that count in the first of an entry's two words.

// Eight entries from sixteen words. The first of each pair decides, unless it equals the limit's.
inline bool draw_eight(const uint32_t* w, uint32_t limit, uint8_t* mask) {
  const __m256 pairs = _mm256_shuffle_ps(_mm256_loadu_ps((const float*)w),
                                         _mm256_loadu_ps((const float*)w + 8), 0b10001000);
  const Words firsts = (Words)_mm256_permute4x64_pd((__m256d)pairs, 0b11011000);
  const __m256i high = (__m256i)(tempered(firsts) & HIGH), bound = _mm256_set1_epi32(limit);
  const __m256i bits = _mm256_srli_epi32(_mm256_cmpgt_epi32(bound, high), 31);
  const __m128i shorts = _mm_packs_epi32(_mm256_castsi256_si128(bits), _mm256_extracti128_si256(bits, 1));
  _mm_storel_epi64((__m128i*)mask, _mm_packs_epi16(shorts, shorts));
  return !_mm256_movemask_epi8(_mm256_cmpeq_epi32(bound, high));
}

}  // namespace twister

// An entry is true if the low 53 bits of its two words are below `limit`.
extern "C" void bernoulli(const int64_t* arguments) {
  using namespace twister;
  struct Arguments {
    int64_t size, limit;
    State *before, *after;
    uint8_t* mask;
  };
  const auto a = unpack<Arguments>(arguments);
  State state = *a.before;
  alignas(32) uint32_t words[N];
  std::copy_n(state.words, N, words);
  int64_t left = state.left, next = state.next;
  const auto word = [&]() -> int64_t {
    if (--left == 0) renew(words), left = N, next = 0;
    return tempered(words[next++]);
  };
  for (int64_t done = 0; done < a.size;) {
    if (left > 16 && done + 8 <= a.size && draw_eight(words + next, a.limit >> 32, a.mask + done)) {
      done += 8, left -= 16, next += 16;
    } else {
      const int64_t high = word() & HIGH;
      a.mask[done++] = (high << 32 | word()) < a.limit;
    }
  }
  state.left = left, state.next = next;
  std::copy_n(words, N, state.words);
  *a.after = state;
}
