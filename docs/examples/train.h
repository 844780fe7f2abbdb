// The network of train.cu: three 3x3 convolutions and a linear layer, on images of 3x32x32.
#ifndef TRAIN_H
#define TRAIN_H

#include <cublas_v2.h>
#include <cuda_runtime.h>
#include <cudnn.h>
#include <curand.h>
#include <float.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#define LAYERS 3
#define CLASSES 10
#define BATCHES 4
#define BLOCK 256

#define CHECK(call) \
    if ((call) != 0) fprintf(stderr, "line %d failed\n", __LINE__), exit(1)

typedef enum { LINEAR, LEAKY } Activation;

typedef struct {
    cudnnTensorDescriptor_t xDesc, yDesc, bDesc;
    cudnnFilterDescriptor_t wDesc;
    cudnnConvolutionDescriptor_t conv;
    int channels, area, outputs, fanIn;
    int weights, biases;  // where they start among the parameters
    float *y, *dy;
} Layer;

static inline int blocks(int n) { return (n + BLOCK - 1) / BLOCK; }

#endif
