// A mock of cuBLAS, cuDNN and NCCL, in the manner of cuda.c.
#include <cudnn_version.h>
#include <stdlib.h>
#include <string.h>

#include "mock.h"

// cuBLAS.

GIVES(cublasCreate_v2, long, new_handle())
GIVES(cublasLtCreate, long, new_handle())
LAUNCHES(cublasLtMatmul)
LAUNCHES(cublasSgemm_v2)
LAUNCHES(cublasDgemm_v2)
LAUNCHES(cublasSgemv_v2)
LAUNCHES(cublasDgemv_v2)
LAUNCHES(cublasSdot_v2)
LAUNCHES(cublasDdot_v2)
LAUNCHES(cublasGemmEx)
LAUNCHES(cublasSgemmStridedBatched)
LAUNCHES(cublasDgemmStridedBatched)
LAUNCHES(cublasGemmStridedBatchedEx)

int cublasLtMatmulAlgoGetHeuristic(void *handle, void *product, void *a, void *b, void *c, void *d,
                                   void *preference, int wanted, void *results, int *found) {
  *found = 1;
  return 0;
}

// cuDNN.

size_t cudnnGetVersion(void) { return CUDNN_VERSION; }

int cudnnGetProperty(int which, int *value) {
  *value = (int[]){CUDNN_MAJOR, CUDNN_MINOR, CUDNN_PATCHLEVEL}[which];
  return 0;
}

GIVES(cudnnCreate, long, new_handle())
LAUNCHES(cudnnConvolutionForward)
LAUNCHES(cudnnConvolutionBackwardData)
LAUNCHES(cudnnConvolutionBackwardFilter)
LAUNCHES(cudnnBatchNormalizationForwardInference)
LAUNCHES(cudnnBatchNormalizationForwardTrainingEx)
LAUNCHES(cudnnBatchNormalizationBackwardEx)
LAUNCHES(cudnnRNNForward)
LAUNCHES(cudnnRNNBackwardData_v8)
LAUNCHES(cudnnRNNBackwardWeights_v8)

// Defines a call whose last argument, after `before`, is a number of bytes that it asks for.
#define ASKS_FOR_BYTES(name, before) \
  int name(before, size_t *size) {   \
    *size = 16;                      \
    return 0;                        \
  }
#define ARGUMENTS_1 void *a
#define ARGUMENTS_5 ARGUMENTS_1, void *b, void *c, void *d, void *e
#define ARGUMENTS_6 ARGUMENTS_5, void *f
#define ARGUMENTS_8 ARGUMENTS_6, void *g, void *h
#define ARGUMENTS_10 ARGUMENTS_8, void *i, void *j

ASKS_FOR_BYTES(cudnnDropoutGetStatesSize, ARGUMENTS_1)
ASKS_FOR_BYTES(cudnnGetBatchNormalizationTrainingExReserveSpaceSize, ARGUMENTS_5)
ASKS_FOR_BYTES(cudnnGetConvolutionForwardWorkspaceSize, ARGUMENTS_6)
ASKS_FOR_BYTES(cudnnGetConvolutionBackwardDataWorkspaceSize, ARGUMENTS_6)
ASKS_FOR_BYTES(cudnnGetConvolutionBackwardFilterWorkspaceSize, ARGUMENTS_6)
ASKS_FOR_BYTES(cudnnGetBatchNormalizationForwardTrainingExWorkspaceSize, ARGUMENTS_8)
ASKS_FOR_BYTES(cudnnGetBatchNormalizationBackwardExWorkspaceSize, ARGUMENTS_10)

struct Algorithm {
  int number, status;
  float time;
  size_t memory;
  int is_deterministic, math, reserved[3];
};

// Defines a call that finds one algorithm for a convolution.
#define FINDS_AN_ALGORITHM(name)                                          \
  int name(ARGUMENTS_5, int wanted, int *found, struct Algorithm *best) { \
    *found = 1;                                                           \
    *best = (struct Algorithm){.is_deterministic = 1};                    \
    return 0;                                                             \
  }

FINDS_AN_ALGORITHM(cudnnGetConvolutionForwardAlgorithm_v7)
FINDS_AN_ALGORITHM(cudnnGetConvolutionBackwardDataAlgorithm_v7)
FINDS_AN_ALGORITHM(cudnnGetConvolutionBackwardFilterAlgorithm_v7)

int cudnnGetRNNTempSpaceSizes(void *handle, void *rnn, int mode, void *x, size_t *work,
                              size_t *reserve) {
  *work = 16;
  if (reserve) *reserve = 16;
  return 0;
}

// torch asks where each gate's weights lie in one flat buffer, and moves a layer's weights there.

struct Matrix {
  int rows, columns;
};

struct RNN {
  int gates, directions, item_size, input_size, hidden_size, layers;
};

GIVES(cudnnCreateTensorDescriptor, struct Matrix *, calloc(1, sizeof(struct Matrix)))
GIVES(cudnnCreateRNNDescriptor, struct RNN *, calloc(1, sizeof(struct RNN)))

int cudnnSetRNNDescriptor_v8(struct RNN *rnn, int algorithm, int cell, int bias,
                             int is_bidirectional, int input_mode, int dtype, int precision,
                             int math, int input_size, int hidden_size, int projection, int layers) {
  const int gates[] = {1, 1, 4, 3}, item_sizes[] = {4, 8, 2};
  *rnn = (struct RNN){gates[cell], 1 + is_bidirectional, dtype < 3 ? item_sizes[dtype] : 2,
                      input_size,  hidden_size,          layers};
  return 0;
}

// A layer has a matrix for each gate's input, and then one for each gate's hidden state.
static struct Matrix matrix_of(struct RNN *rnn, int layer, int index) {
  int inputs = layer < rnn->directions ? rnn->input_size : rnn->directions * rnn->hidden_size;
  return (struct Matrix){rnn->hidden_size, index < rnn->gates ? inputs : rnn->hidden_size};
}

static size_t bytes_of_matrices_before(struct RNN *rnn, int layer, int index) {
  size_t items = 0;
  for (int i = 0; i < layer * 2 * rnn->gates + index; i++)
    items += rnn->hidden_size * matrix_of(rnn, i / (2 * rnn->gates), i % (2 * rnn->gates)).columns;
  return items * rnn->item_size;
}

static size_t bytes_before_bias(struct RNN *rnn, int layer, int index) {
  size_t matrices = bytes_of_matrices_before(rnn, rnn->layers * rnn->directions, 0);
  return matrices + (layer * 2 * rnn->gates + index) * rnn->hidden_size * rnn->item_size;
}

int cudnnGetRNNWeightSpaceSize(void *handle, struct RNN *rnn, size_t *size) {
  *size = bytes_before_bias(rnn, rnn->layers * rnn->directions, 0);
  return 0;
}

int cudnnGetRNNWeightParams(void *handle, struct RNN *rnn, int layer, size_t size, char *buffer,
                            int index, struct Matrix *matrix, void **matrix_address,
                            struct Matrix *bias, void **bias_address) {
  if (matrix) *matrix = matrix_of(rnn, layer, index);
  if (matrix_address) *matrix_address = buffer + bytes_of_matrices_before(rnn, layer, index);
  if (bias) *bias = (struct Matrix){rnn->hidden_size, 1};
  if (bias_address) *bias_address = buffer + bytes_before_bias(rnn, layer, index);
  return 0;
}

int cudnnGetTensorNdDescriptor(struct Matrix *matrix, int wanted, int *dtype, int *ndim, int *sizes) {
  *ndim = 3;
  memcpy(sizes, (int[]){1, matrix->rows, matrix->columns}, sizeof(int[3]));
  return 0;
}

// NCCL.

GIVES(ncclGetVersion, int, 22809)
GIVES(ncclCommInitRank, long, new_handle())
GIVES(ncclCommInitRankConfig, long, new_handle())
LAUNCHES(ncclAllReduce)
LAUNCHES(ncclAllGather)
LAUNCHES(ncclReduceScatter)
LAUNCHES(ncclBcast)
LAUNCHES(ncclBroadcast)

int ncclCommSplit(void *parent, int color, int key, long *communicator) {
  *communicator = new_handle();
  return 0;
}

int ncclCommGetAsyncError(void *communicator, int *error) {
  *error = 0;
  return 0;
}

// Aborting ends the kernels that wait for other ranks.
int ncclCommAbort(void) {
  is_stuck = 0;
  return 0;
}
