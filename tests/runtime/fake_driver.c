/* A stand-in for the CUDA driver that records launches. It is built against the real header, so
 * it also checks the structures that both launchers fill. */
#include <cuda.h>
#include <stdint.h>

enum { PARAMETERS = 4 };
int64_t launches, next_status, last_launch[9 + PARAMETERS];
static __thread CUcontext contexts[8];
static __thread int depth;

CUresult cuCtxGetCurrent(CUcontext *context) { *context = contexts[depth]; return 0; }
CUresult cuCtxPushCurrent(CUcontext context) { contexts[++depth] = context; return 0; }
CUresult cuCtxPopCurrent(CUcontext *context) { *context = contexts[depth--]; return 0; }

/* Contexts from 0x1000 on are of the CPU's "device", and smaller ones of another. */
CUresult cuCtxGetDevice(CUdevice *device) {
  *device = (intptr_t)contexts[depth] < 0x1000 ? 7 : -1;
  return 0;
}

CUresult cuLaunchKernelEx(const CUlaunchConfig *config, CUfunction function, void **parameters,
                          void **extra) {
  if (next_status) return next_status;
  int64_t *field = last_launch;
  *field++ = (int64_t)contexts[depth];
  *field++ = (int64_t)function;
  *field++ = config->gridDimX;
  *field++ = config->gridDimY;
  *field++ = config->gridDimZ;
  *field++ = config->blockDimX * config->blockDimY * config->blockDimZ;
  *field++ = config->sharedMemBytes;
  *field++ = config->numAttrs == 1 &&
             config->attrs->id == CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION &&
             config->attrs->value.programmaticStreamSerializationAllowed;
  *field++ = (int64_t)config->hStream;
  for (int i = 0; i < PARAMETERS; i++) *field++ = *(int64_t *)parameters[i];
  __atomic_add_fetch(&launches, 1, __ATOMIC_SEQ_CST);
  return 0;
}
