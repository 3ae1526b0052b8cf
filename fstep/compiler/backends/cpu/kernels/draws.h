// A mask from torch's CPU generator, MT19937 (Matsumoto and Nishimura, 1998). torch takes its words
// one at a time. Here they come a whole state at a time, in loops that the compiler vectorizes.

namespace twister {

constexpr int N = 624, M = 397;

// What `Generator.get_state` gives.
struct State {
  uint64_t seed;
  int32_t left, is_seeded;  // `left` is one more than the words that remain.
  uint64_t next, words[N];
  char cached_normals[40];
};

inline uint32_t twisted(uint32_t word, uint32_t neighbour, uint32_t far) {
  const uint32_t joined = (word & 0x80000000u) | (neighbour & 0x7FFFFFFFu);
  return far ^ (joined >> 1) ^ (-(neighbour & 1u) & 0x9908B0DFu);
}

inline void renew(uint32_t* w) {
#pragma omp simd
  for (int i = 0; i < N - M; i++) w[i] = twisted(w[i], w[i + 1], w[i + M]);
#pragma omp simd safelen(64)
  for (int i = N - M; i < N - 1; i++) w[i] = twisted(w[i], w[i + 1], w[i + M - N]);
  w[N - 1] = twisted(w[N - 1], w[0], w[M - 1]);
}

inline uint32_t tempered(uint32_t y) {
  y ^= y >> 11;
  y ^= (y << 7) & 0x9D2C5680u;
  y ^= (y << 15) & 0xEFC60000u;
  return y ^ (y >> 18);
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
  const int32_t high = a.limit >> 32;
  const uint32_t low = a.limit;
  State state = *a.before;
  uint32_t words[N], drawn[N + 1];
  std::copy_n(state.words, N, words);
  for (int64_t done = 0, held = 0; done < a.size;) {
    if (state.left == 1) {
      renew(words);
      state.left = N + 1, state.next = 0;
    }
    const int64_t count = std::min<int64_t>(state.left - 1, 2 * (a.size - done) - held);
    const uint32_t* from = words + state.next;
#pragma omp simd
    for (int64_t i = 0; i < count; i++) drawn[held + i] = tempered(from[i]);
    state.left -= count, state.next += count, held += count;
    uint8_t* to = a.mask + done;
#pragma omp simd
    for (int64_t i = 0; i < held / 2; i++) {
      const int32_t first = drawn[2 * i] & 0x1FFFFF;
      to[i] = (first < high) | ((first == high) & (drawn[2 * i + 1] < low));
    }
    drawn[0] = drawn[held - 1];  // It is used if it has no partner yet.
    done += held / 2, held %= 2;
  }
  std::copy_n(words, N, state.words);
  *a.after = state;
}
