// For frames that `causal_conv` cannot read in chunks. Joins the cache and x, with the channels
// padded by zeros, and writes the next cache. A thread takes one chunk of a pixel.
constexpr int CHUNK = 8;

KERNEL void gather_frames(const Arguments a) {
  const u32 pixels = a.height * a.width, frames = a.cached + a.frames;
  const u32 blocks = cdiv(pixels, THREADS), chunks = cdiv(u32(a.channels), CHUNK);
  const u32 chunk = block_index() % chunks, block = block_index() / chunks;
  const u32 pixel = block % blocks * THREADS + thread_index();
  const i64 frame = block / blocks % frames, item = block / blocks / frames;
  wait_for_predecessor();
  release_successor();
  if (pixel >= pixels) return;

  const bool is_new = frame >= a.cached;
  const auto stride = [&](int axis) { return is_new ? a.x_strides[axis] : a.cache_strides[axis]; };
  const Real* from = (is_new ? a.x + (frame - a.cached) * stride(1) : a.cache + frame * stride(1)) +
                     item * stride(0) + pixel / u32(a.width) * stride(2) +
                     pixel % u32(a.width) * stride(3);
  Real values[CHUNK];
  FOR(i, CHUNK) {
    const int channel = chunk * CHUNK + i;
    values[i] = channel < a.channels ? load(from + channel * stride(4)) : Real{};
  }
  Words<CHUNK / 2> words;
  FOR(i, CHUNK / 2) words[i] = values[2 * i].bits | u32(values[2 * i + 1].bits) << 16;
  store_as(a.joined + (((item * frames + frame) * pixels + pixel) * chunks + chunk) * CHUNK, words);

  const i64 kept_frame = frame - (frames - a.kept);
  if (kept_frame < 0) return;
  Real* to = a.next_cache + ((item * a.kept + kept_frame) * pixels + pixel) * a.channels;
  FOR(i, CHUNK) if (chunk * CHUNK + i < a.channels) store(to + chunk * CHUNK + i, values[i]);
}
