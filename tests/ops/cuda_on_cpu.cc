// Runs the CUDA kernels as loops: the little of CUDA that they use, and then their source.
#include <algorithm>
#include <cmath>
#include <cstring>
#include <vector>

#define __global__
#define __device__
using std::max;
using std::min;

static struct { unsigned x; } blockIdx, blockDim, threadIdx;

static float __uint_as_float(unsigned bits) { float v; std::memcpy(&v, &bits, 4); return v; }
static unsigned __float_as_uint(float v) { unsigned bits; std::memcpy(&bits, &v, 4); return bits; }

// A block's threads run from the last to the first, so the lane that is read has run already.
static std::vector<std::vector<float>> shuffled;
static float __shfl_down_sync(unsigned, float value, int step, int width) {
  std::vector<float>& own = shuffled[threadIdx.x];
  own.push_back(value);
  if (int(threadIdx.x) % width + step >= width) return value;
  return shuffled[threadIdx.x + step].at(own.size() - 1);
}

#include "kernels.cu"

typedef void* P;

extern "C" void run(void (*kernel)(P, P, P, P, P, P, P, P), unsigned blocks, unsigned threads, P* a) {
  blockDim.x = threads;
  for (blockIdx.x = 0; blockIdx.x < blocks; ++blockIdx.x) {
    shuffled.assign(threads, {});
    for (threadIdx.x = threads; threadIdx.x-- > 0;) {
      kernel(a[0], a[1], a[2], a[3], a[4], a[5], a[6], a[7]);
    }
  }
}
