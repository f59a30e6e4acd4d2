// The beam search of search.py for a CPU, where PyTorch's topk and argmin take most of its time.

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <limits>
#include <thread>
#include <vector>

namespace {

constexpr int kEntries = 256, kDim = 8, kMaxStages = 4, kMinVectorsPerThread = 64;
constexpr int kLanes = VECTOR_BYTES / 4, kChunks = kEntries / kLanes;
typedef float Floats __attribute__((vector_size(VECTOR_BYTES)));
typedef int32_t Ints __attribute__((vector_size(VECTOR_BYTES)));

struct Stage {
    const float* entries;
    Floats columns[kChunks][kDim];  // -2 times the entries, one to a lane
    Floats norms[kChunks];
};

struct Paths {
    float residuals[kEntries][kDim], norms[kEntries];
    uint8_t codes[kEntries][kMaxStages];
    int count;
};

// Gives each entry its best path. A key orders entries by distance, and ends in the entry's number
// so that no two are equal.
void score(const Stage& stage, const Paths& paths, Ints* keys, Ints* parents) {
    Ints entry;
    for (int lane = 0; lane < kLanes; ++lane) entry[lane] = lane;
    for (int chunk = 0; chunk < kChunks; ++chunk, entry += kLanes) {
        Floats best = Floats{} + std::numeric_limits<float>::max();
        Ints parent = {};
        for (int path = 0; path < paths.count; ++path) {
            Floats distance = stage.norms[chunk] + paths.norms[path];
            for (int i = 0; i < kDim; ++i) {
                distance += paths.residuals[path][i] * stage.columns[chunk][i];
            }
            parent = distance < best ? Ints{} + path : parent;
            best = distance < best ? distance : best;
        }
        keys[chunk] = ((Ints)(best > 0 ? best : Floats{}) & -kEntries) | entry;
        parents[chunk] = parent;
    }
}

// A bound that exactly `count` keys do not exceed.
int32_t bound_of_smallest(const int32_t* keys, int count) {
    int32_t low = keys[0], high = keys[0];
    for (int entry = 0; entry < kEntries; ++entry) {
        low = std::min(low, keys[entry]);
        high = std::max(high, keys[entry]);
    }
    while (count > 1 && low < high) {
        int32_t middle = low + (high - low) / 2;
        int within = 0;
        for (int entry = 0; entry < kEntries; ++entry) within += keys[entry] <= middle;
        if (within == count) return middle;
        low = within < count ? middle + 1 : low;
        high = within < count ? high : middle;
    }
    return low;
}

void extend(const Stage& stage, int number, const Paths& paths, int beam, Paths& next) {
    Ints key_chunks[kChunks], parent_chunks[kChunks];
    score(stage, paths, key_chunks, parent_chunks);
    int32_t keys[kEntries], parents[kEntries], chosen[kEntries];
    std::memcpy(keys, key_chunks, sizeof keys);
    std::memcpy(parents, parent_chunks, sizeof parents);
    int32_t bound = bound_of_smallest(keys, beam);
    next.count = 0;
    for (int entry = 0; entry < kEntries; ++entry) {
        chosen[next.count] = entry;
        next.count += keys[entry] <= bound;
    }
    for (int path = 0; path < next.count; ++path) {
        int entry = chosen[path], parent = parents[entry];
        float norm = 0;
        for (int i = 0; i < kDim; ++i) {
            float residual = paths.residuals[parent][i] - stage.entries[entry * kDim + i];
            next.residuals[path][i] = residual;
            norm += residual * residual;
        }
        next.norms[path] = norm;
        std::memcpy(next.codes[path], paths.codes[parent], kMaxStages);
        next.codes[path][number] = entry;
    }
}

void transpose(const float* entries, Stage& stage) {
    stage.entries = entries;
    for (int entry = 0; entry < kEntries; ++entry) {
        float norm = 0;
        for (int i = 0; i < kDim; ++i) {
            float value = entries[entry * kDim + i];
            stage.columns[entry / kLanes][i][entry % kLanes] = -2 * value;
            norm += value * value;
        }
        stage.norms[entry / kLanes][entry % kLanes] = norm;
    }
}

}  // namespace

// vectors is (count, 8), codebooks (stages, 256, 8) and indices (stages, count), all contiguous.
extern "C" void beam_search(const float* vectors, const float* codebooks, uint8_t* indices,
                            int64_t count, int64_t stages, int64_t beam, int64_t threads) {
    Stage tables[kMaxStages];
    for (int stage = 0; stage < stages; ++stage) {
        transpose(codebooks + stage * kEntries * kDim, tables[stage]);
    }
    threads = std::clamp<int64_t>(count / kMinVectorsPerThread, 1, threads);
    auto search_share = [&](int64_t thread) {
        Paths paths[2] = {};
        for (int64_t at = count * thread / threads; at < count * (thread + 1) / threads; ++at) {
            paths[0].count = 1;
            paths[0].norms[0] = 0;
            for (int i = 0; i < kDim; ++i) {
                float value = paths[0].residuals[0][i] = vectors[at * kDim + i];
                paths[0].norms[0] += value * value;
            }
            for (int stage = 0; stage < stages; ++stage) {
                int keep = stage + 1 < stages ? beam : 1;
                extend(tables[stage], stage, paths[stage % 2], keep, paths[1 - stage % 2]);
            }
            for (int stage = 0; stage < stages; ++stage) {
                indices[stage * count + at] = paths[stages % 2].codes[0][stage];
            }
        }
    };
    std::vector<std::thread> others;
    for (int64_t thread = 1; thread < threads; ++thread) others.emplace_back(search_share, thread);
    search_share(0);
    for (auto& other : others) other.join();
}
