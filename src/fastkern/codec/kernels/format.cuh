// The packed format, as format.py defines it.
#pragma once

constexpr int ENTRIES = 256, D_SUB = 8, GROUP = 2048, WORD_COLUMNS = 4 * D_SUB;

// A layer's indices in 32-bit words, counted from the start of one row. Offsets within the next
// 4096 rows fit 32 bits.
struct PackedRows {
  const u32* first_word;
  const Half* first_scale;
  i64 stage_words;
  int row_words, words_into_group;

  template <class Layer>
  INLINE PackedRows(const Layer& layer, int row) {
    const u64 position = u64(row) * u32(layer.padded_width);
    first_word = reinterpret_cast<const u32*>(layer.indices) + position / WORD_COLUMNS;
    first_scale = layer.scales + position / GROUP;
    stage_words = u64(layer.stage_stride) / 4;
    row_words = u32(layer.padded_width) / WORD_COLUMNS;
    words_into_group = position % GROUP / WORD_COLUMNS;
  }

  INLINE const u32* indices(int stage, u32 word) const {
    return first_word + stage * stage_words + word;
  }
  INLINE Half scale(u32 word) const {
    return load(first_scale + (word + words_into_group) / (GROUP / WORD_COLUMNS));
  }
};
