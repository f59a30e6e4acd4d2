// A layer's weight in its original basis, from `first_row` on. A warp decodes and rotates back one
// tile: up to 2048 columns of a row.
//
// A lane first holds 64 neighbouring columns, and after one transposition two out of every 64.
#include "codebooks.cuh"
#include "rotation.cuh"

struct Shared {
  SharedCodebooks codebooks;
  // Padded so that both rows and columns spread over the banks.
  alignas(16) float transposes[WARPS][32][36];
};

struct Tile {
  int row, start;
  // Each of these covers 32 columns.
  u32 indices[2][STAGES], scales[2];
  float row_scale;

  // Words past the row's end repeat its last; none pairs with another or is stored.
  INLINE void fetch(const Arguments& a, u32 index) {
    const u32 tiles_per_row = cdiv(u32(a.padded_width), MAX_BLOCK);
    row = index / tiles_per_row, start = index % tiles_per_row * MAX_BLOCK;
    const PackedRows packed(a, a.first_row + row);
    FOR(w, 2) {
      const u32 word = min(start / WORD_COLUMNS + 2 * lane_index() + w, packed.row_words - 1);
      FOR(stage, STAGES) indices[w][stage] = load(packed.indices(stage, word));
      scales[w] = packed.scale(word).bits;
    }
    row_scale = load(a.row_scales + a.first_row + row);
  }
};

// Two finite results, negated where the two bytes of `signs` are negative.
template <class T>
INLINE u32 signed_pair(T type, float low, float high, u32 signs) {
  return pack_finite(type, low, high) ^ (permute_bytes(signs, 0, 0x1100) & 0x80008000u);
}
INLINE Words<2> signed_pair(float, float low, float high, u32 signs) {
  const auto each = [](float value, u32 sign) {
    return bits_of(saturate(value, 0x1.FFFFFEp127f)) ^ (sign & 0x80000000u);
  };
  return {each(low, signs << 24), each(high, signs << 16)};
}

// A WHOLE tile is one block inside the weight, with a scale that is safe to apply first.
// PAIRED rows have an even width and aligned, dense pairs.
template <bool WHOLE>
INLINE void restore(const Arguments& a, Shared& shared, const Tile& tile) {
  const int lane = lane_index(), width = min(int(a.padded_width) - tile.start, MAX_BLOCK);
  const auto block_at = [&](int column) {
    return WHOLE ? MAX_BLOCK : block_holding(column, width);
  };

  // The tensor cores widen and add up the entries in an eighth of the instructions.
  float values[64] = {};
  const u32 identity = identity_fragment();
  FOR(v, 8) {
    FOR(stage, STAGES) {
      const Entry entry = shared.codebooks.entry(stage, tile.indices[v / 4][stage], v % 4);
      FOR(i, 2)
        multiply(Half{}, values + v * D_SUB + 4 * i, entry[2 * i], entry[2 * i + 1], identity);
    }
    const float norm = inverse_root(block_at(64 * lane + v / 4 * 32));
    const float scale = half_of<Half>(tile.scales[v / 4], 0) * norm;
    FOR(j, D_SUB) values[v * D_SUB + j] *= WHOLE ? scale * tile.row_scale : scale;
  }
  transform_registers(values,
                      [&](int, int apart) { return apart < 32 || block_at(64 * lane) > 32; });

  float halves[2][32];
  auto& transpose = shared.transposes[warp_index()];
  FOR(odd, 2) {
    sync_warp();
    FOR(q, 8) {
      const float* v = values + 8 * q + odd;
      reinterpret_cast<Vector<float, 4>*>(transpose[lane])[q] = {v[0], v[2], v[4], v[6]};
    }
    sync_warp();
    FOR(i, 32) halves[odd][i] = transpose[i][lane];
    transform_registers(halves[odd], [&](int i, int apart) {
      return WHOLE || 64 * ((i | (2 * apart - 1)) + 1) <= width;
    });
  }

  const int first = tile.start + 2 * lane;
  const i64 stride = PAIRED ? 1 : a.out_strides[1];
  Real* out = a.out + tile.row * a.out_strides[0] + first * stride;
  u32 signs[32];
  FOR(i, 32) {
    const auto at = [&](int column, int size) {
      return a.signs + (WHOLE ? column : min(column, int(a.width) - size));
    };
    const int column = first + 64 * i;
    if constexpr (PAIRED) signs[i] = load_as<u16>(at(column, 2));
    else signs[i] = u8(load(at(column, 1))) | load(at(column + 1, 1)) << 8;
  }
  FOR(i, 32) {
    const float scale = WHOLE ? 1 : tile.row_scale;
    const auto pair = signed_pair(Real{}, halves[0][i] * scale, halves[1][i] * scale, signs[i]);
    const int left = WHOLE ? 2 : int(a.width) - first - 64 * i;
    if (PAIRED && left > 0) store_as(out + 64 * i, pair);
    const auto& each = reinterpret_cast<const Vector<Real, 2>&>(pair);
    FOR(j, 2) if (!PAIRED && j < left) store(out + (64 * i + j) * stride, each[j]);
  }
}

KERNEL void dequantize(const Arguments a) {
  auto& shared = shared_memory<Shared>();
  const u32 warps = block_count() * WARPS;
  u32 tile = uniform_warp_index() * block_count() + block_index();
  Tile next;
  wait_for_predecessor();
  if (tile < a.tiles) next.fetch(a, tile);
  shared.codebooks.fill_from(a.codebooks);
  sync_block();
  ROLLED for (; tile < a.tiles; tile += warps) {
    const Tile now = next;
    if (tile + warps < a.tiles) next.fetch(a, tile + warps);
    const bool is_moderate = 1e-25f < now.row_scale && now.row_scale < 1e25f;
    if (shuffle_word(now.start + MAX_BLOCK <= a.width && is_moderate, 0))
      restore<true>(a, shared, now);
    else
      restore<false>(a, shared, now);
  }
}
