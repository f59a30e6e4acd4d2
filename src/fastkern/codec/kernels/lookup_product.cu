// One token times a packed weight, by looking up products instead of decoding weights.
//
// A unit of work is one stage of one slice of 128 input vectors. Its table holds each vector's dot
// product with all 256 entries, so that an index costs one 2-byte load. The blocks of a cluster
// share out the units and add up their sums at the end; clusters share out the weight's rows.
//
// The first warps rotate the token and build the next table while the others read the last.
#include "format.cuh"
#include "rotation.cuh"

constexpr int READERS = WARPS - BUILDERS, MAX_ROWS = 4096, SLICE_WORDS = SLICE / WORD_COLUMNS;

// Vector 16 * chunk + 4 * word + byte lies at [entry][word / 2][4 * chunk + byte][word % 2].
using Table = Half[ENTRIES][2][32][2];

struct Shared {
  alignas(16) Table tables[2];
  float factors[2];
  SliceRotation rotation;
  // Pairs of rotated columns. A gap after each chunk spreads the builders' loads over the banks.
  u32 rotated[8 * 68];
  float sums[MAX_ROWS];
  float inbox[CLUSTER][MAX_ROWS / CLUSTER];
  Mailbox mailbox;
};

// A warp tabulates half of the vectors for its share of the entries, on the tensor cores.
struct Builder {
  static constexpr int TILES = ENTRIES / 16 / (BUILDERS / 2), AT_ONCE = 2;
  u32 vectors[2][4], entries[TILES][2];

  INLINE static int first_entry() { return warp_index() / 2 * TILES * 16 + lane_index() / 4; }

  INLINE void fetch_entries(const Half* codebooks, int stage) {
    const Half* first =
        codebooks + (stage * ENTRIES + first_entry()) * D_SUB + lane_index() % 4 * 2;
    FOR(i, 2 * TILES) entries[i / 2][i % 2] = load_as<u32>(first + i * 8 * D_SUB);
  }

  // The columns are ordered so that each lane's results are neighbours in the table.
  INLINE void take_vectors(const u32* rotated) {
    const int column = lane_index() / 4, word = warp_index() % 2 * 2 + column % 2;
    const u32* first = rotated + column / 2 * 68 + word * 16 + lane_index() % 4;
    FOR(half, 2) FOR(byte, 4) vectors[half][byte] = first[half * 4 * 68 + byte * 4];
  }

  // Unrolled whole, this would spill.
  INLINE void tabulate(Table& table) {
    ROLLED for (int done = 0; done < TILES; done += AT_ONCE) {
      tabulate_some(table[first_entry() + 16 * done][warp_index() % 2][0]);
      FOR(i, 2 * (TILES - AT_ONCE)) entries[i / 2][i % 2] = entries[i / 2 + AT_ONCE][i % 2];
    }
  }

  INLINE void tabulate_some(Half* plane) const {
    const int odd = lane_index() / 4 % 2;
    auto* first = reinterpret_cast<Words<4>*>(plane) + lane_index() % 4;
    FOR(tile, AT_ONCE) {
      float dots[2][4][4] = {};
      FOR(half, 2) FOR(byte, 4) {
        multiply(Half{}, dots[half][byte], entries[tile][0], entries[tile][1], vectors[half][byte]);
      }
      // Odd entries store their halves in the other order, or two would meet in the banks.
      FOR(row, 2) FOR(pass, 2) {
        Words<4> words;
        FOR(byte, 4) {
          const u32 low = pack(Half{}, dots[0][byte][2 * row], dots[0][byte][2 * row + 1]);
          const u32 high = pack(Half{}, dots[1][byte][2 * row], dots[1][byte][2 * row + 1]);
          words[byte] = pass ^ odd ? high : low;
        }
        (first + (pass ^ odd) * 4)[(tile * 16 + row * 8) * 16] = words;
      }
    }
  }
};

// Lane 4g + t takes chunks t and t + 4 of rows g and g + 8. The order of its chunks and of each
// word's bytes depends on g, so that a warp's lanes always use 32 different banks.
INLINE int chunk_of(int half) { return lane_index() % 4 + 4 * (half ^ lane_index() / 16); }

struct Lookup {
  u32 banks[2], selectors[4];
  Words<2> own_sums;

  INLINE Lookup() {
    const int g = lane_index() / 4, t = lane_index() % 4;
    FOR(half, 2) banks[half] = (0x0C080400u ^ g % 4 * 0x04040404u) + chunk_of(half) * 0x10101010u;
    // Builds index * 256 + bank * 4. The sign of a bank's byte supplies the zeros.
    FOR(pass, 4) selectors[pass] = 0xCC04 + pass + ((pass ^ g % 4) << 4);
    FOR(half, 2) own_sums[half] = g == 2 * t + half ? 0x3C00 : 0;
  }

  // Adds one word of each of the lane's four chunks to sums[2 * row + half].
  INLINE void add(float* sums, const Table& table, const Words<4> (&indices)[2][2],
                  int word) const {
    const char* plane = reinterpret_cast<const char*>(&table[0][word / 2][0][word % 2]);
    FOR(pass, 4) {
      Words<4> dots;
      FOR(i, 4) {
        const u32 offset =
            permute_bytes(indices[i % 2][i / 2][word], banks[i / 2], selectors[pass]);
        dots[i] = *reinterpret_cast<const u16*>(plane + offset);
      }
      multiply(Half{}, sums, dots, own_sums);
    }
  }
};

// A lane's part of 16 rows of a unit. With WHOLE, rows are padded to 128 and chunks are aligned.
struct Tile {
  Words<4> indices[2][2];
  // A row's slice touches at most two groups. The second begins at word `boundaries` of the slice.
  u32 scales[2][2], boundaries[2];

  // What lies past the end repeats the last row or word. The tables are zero for such words.
  INLINE void fetch(const PackedRows& packed, int rows, u32 unit, int first_row) {
    const int start = unit / STAGES * SLICE_WORDS,
              words = min(packed.row_words - start, SLICE_WORDS);
    const u32* stage = packed.indices(unit % STAGES, 0);
    FOR(row, 2) {
      const u32 first =
          min(first_row + 8 * row + lane_index() / 4, rows - 1) * packed.row_words + start;
      FOR(half, 2) {
        if constexpr (WHOLE)
          indices[row][half] =
              load_as<Words<4>>(stage + (first + min(4 * chunk_of(half), words - 4)));
        else FOR(w, 4)
          indices[row][half][w] = load(stage + (first + min(4 * chunk_of(half) + w, words - 1)));
      }
      scales[row][0] = packed.scale(first).bits;
      if constexpr (STRADDLES) {
        scales[row][1] = packed.scale(first + words - 1).bits;
        boundaries[row] = 64 - (first + packed.words_into_group) % 64;
      }
    }
  }

  // Row g's total in lanes with an even t, and row g + 8's in the others.
  INLINE float product(const Table& table, const Lookup& lookup) const {
    constexpr int PARTS = WHOLE ? 2 : 4;
    float sums[PARTS][4] = {}, totals[2] = {};
    FOR(word, 4) lookup.add(sums[word % PARTS], table, indices, word);
    FOR(row, 2) FOR(half, 2) FOR(part, PARTS) {
      const bool is_past = STRADDLES && 4 * chunk_of(half) + (WHOLE ? 0 : part) >= boundaries[row];
      const float scale = half_of<Half>(is_past ? scales[row][1] : scales[row][0], 0);
      totals[row] += sums[part][2 * row + half] * scale;
    }
    const bool odd = lane_index() % 2;
    const float total = (odd ? totals[1] : totals[0]) + shuffle_xor(odd ? totals[0] : totals[1], 1);
    return total + shuffle_xor(total, 2);
  }
};

// One cluster's rows. Its block `rank` finishes the groups of four that are `rank` mod CLUSTER.
struct Share {
  int first, rows;

  // The plan launches enough clusters that `rows` is at most MAX_ROWS.
  INLINE explicit Share(const Arguments& a) {
    const u32 all_rows = a.rows;
    const int each = 4 * cdiv(all_rows, 4 * (u32(block_count()) / CLUSTER));
    first = u32(block_index()) / CLUSTER * each;
    rows = min(each, int(all_rows) - first);
  }

  // The parentheses ask for the index in the whole grid, even in a merged launch.
  INLINE static u32 rank() { return u32((block_index)()) % CLUSTER; }
  INLINE static int own_row(u32 i) { return (i / 4 * CLUSTER + rank()) * 4 + i % 4; }
  INLINE int own_rows() const {
    return u32(rows) / (4 * CLUSTER) * 4 +
           min(max(int(rows % (4u * CLUSTER) - 4 * rank()), 0), 4);
  }
};

INLINE void write_rows(const Arguments& a, Shared& shared, const Share& share) {
  const auto bias = static_cast<const Real*>(a.bias);
  float scale, addend = 0;
  const auto fetch = [&](int i) {
    if (Share::own_row(i) >= share.rows) return;
    scale = load(a.row_scales + share.first + Share::own_row(i));
    if (bias) addend = to_float(load(bias + (share.first + Share::own_row(i)) * a.bias_stride));
  };
  fetch(thread_index());
  sync_block();
  shared.mailbox.wait_for_others();
  ROLLED for (u32 row = thread_index(); row < share.rows; row += THREADS) {
    float& place = shared.inbox[Share::rank()][row / (4 * CLUSTER) * 4 + row % 4];
    shared.mailbox.send(row / 4 % CLUSTER, place, shared.sums[row]);
  }
  ROLLED for (int i = thread_index(); Share::own_row(i) < share.rows; fetch(i += THREADS)) {
    shared.mailbox.receive();
    float total = 0;
    FOR(sender, CLUSTER) total += shared.inbox[sender][i];
    total = total * scale + addend;
    store_floats<1>(a.out + (share.first + Share::own_row(i)) * a.out_stride, &total);
  }
}

// The units of this block. It meets its readers at barrier 1 once each table is ready.
struct Units {
  u32 first, end;

  INLINE explicit Units(u32 padded_width) {
    const u32 all = cdiv(padded_width, SLICE) * STAGES;
    first = Share::rank() * all / CLUSTER, end = (Share::rank() + 1) * all / CLUSTER;
  }
};

INLINE void build_tables(const Arguments& a, Shared& shared, Units units) {
  const Token<Real, DENSE> token{a.x, a.x_stride, a.signs, int(a.width)};
  const bool rotates = BUILDERS == 4 || uniform_warp_index() < 4;
  Builder builder;
  float factor;
  builder.fetch_entries(a.codebooks, units.first % STAGES);
  ROLLED for (u32 unit = units.first; unit < units.end; unit++) {
    if (unit == units.first || unit % STAGES == 0) {
      auto& rotation = shared.rotation;
      if (rotates) rotation.post_peak(rotation.begin(token, unit / STAGES, a.padded_width));
      sync_some<2, 32 * BUILDERS>();
      // Two more steps leave the vectors below 2^6, and their dot products well within fp16.
      const Normaliser<4> normaliser(rotation.peak());
      factor = normaliser.inverse();
      const auto write = [&](u32 at, u32 pair) { shared.rotated[at / 2 + at / 128 * 4] = pair; };
      if (rotates) rotation.finish(unit / STAGES, a.padded_width, normaliser.factor(), write);
      sync_some<2, 32 * BUILDERS>();
      builder.take_vectors(shared.rotated);
    }
    builder.tabulate(shared.tables[unit % 2]);
    builder.fetch_entries(a.codebooks, (unit + 1) % STAGES);
    if (thread_index() == 0) shared.factors[unit % 2] = factor;
    sync_some<1, THREADS>();
  }
}

INLINE void read_tables(const Arguments& a, Shared& shared, Units units, const Share& share) {
  const PackedRows packed(a, share.first);
  const int start = 16 * (uniform_warp_index() - BUILDERS);
  Tile next;
  next.fetch(packed, share.rows, units.first, start);
  const Lookup lookup;
  ROLLED for (u32 unit = units.first; unit < units.end; unit++) {
    sync_some<1, THREADS>();
    ROLLED for (int first_row = start; first_row < share.rows; first_row += 16 * READERS) {
      // Copied whole, because a warp can wait only for all the loads of a kind, not for the oldest.
      const Tile now = next;
      const bool is_last = first_row + 16 * READERS >= share.rows;
      if (unit + is_last < units.end)
        next.fetch(packed, share.rows, unit + is_last, is_last ? start : first_row + 16 * READERS);
      const float total = now.product(shared.tables[unit % 2], lookup) * shared.factors[unit % 2];
      float& sum = shared.sums[first_row + lane_index() % 2 * 8 + lane_index() / 4];
      if (lane_index() % 4 < 2) sum = unit == units.first ? total : sum + total;
    }
  }
}

KERNEL void lookup_product(const Arguments a) {
  auto& shared = shared_memory<Shared>();
  const Units units(a.padded_width);
  const bool builds = uniform_warp_index() < BUILDERS;
  if (builds) {
    const int column = units.first / STAGES / 2 * MAX_BLOCK + thread_index() % 128 * 16;
    if (column < a.width) prefetch(a.x + column * a.x_stride), prefetch(a.signs + column);
    FOR(stage, STAGES) prefetch(a.codebooks + (stage * ENTRIES + thread_index() % 128 * 2) * D_SUB);
  }
  const Share share(a);
  if (share.rows <= 0) return;
  shared.mailbox.open(CLUSTER * share.own_rows());
  wait_for_predecessor();
  release_successor();
  if (builds) build_tables(a, shared, units);
  else read_tables(a, shared, units, share);
  write_rows(a, shared, share);
}
