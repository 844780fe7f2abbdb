// Trains a small network to find stripes in noise. train.py is its port, and loads these kernels.
//
//     nvcc train.cu -lcudnn -lcublas -lcurand -o train && ./train [steps] [batch]
#include "train.h"

// Image number i is of class i % CLASSES, which says where its stripes are.
__global__ void draw_stripes(int n, int pixels, float* images) {
    const int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n && i % pixels % CLASSES == i / pixels % CLASSES) images[i] += 1.5f;
}

template <typename T>
__global__ void add_bias(int n, int channels, int area, Activation activation, const T* bias, T* y) {
    const int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i >= n) return;
    const T sum = y[i] + bias[i / area % channels];
    y[i] = activation == LEAKY && sum < 0 ? T(0.1) * sum : sum;
}

__global__ void leaky_gradient(int n, const float* y, float* dy) {
    const int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n && y[i] < 0) dy[i] *= 0.1f;
}

// Each row's share of the mean loss. Its scores become their gradients.
__global__ void softmax_loss(int rows, int first, float* scores, float* losses) {
    const int row = blockIdx.x * blockDim.x + threadIdx.x, label = (first + row) % CLASSES;
    if (row >= rows) return;
    float *z = scores + row * CLASSES, most = -FLT_MAX, sum = 0;
    for (int k = 0; k < CLASSES; ++k) most = fmaxf(most, z[k]);
    for (int k = 0; k < CLASSES; ++k) sum += expf(z[k] - most);
    losses[row] = (logf(sum) + most - z[label]) / rows;
    for (int k = 0; k < CLASSES; ++k) z[k] = (expf(z[k] - most) / sum - (k == label)) / rows;
}

// One block sums each column, in a fixed order.
__global__ void sum_rows(int rows, int columns, const float* x, float* sums) {
    __shared__ float parts[BLOCK];
    float part = 0;
    for (int row = threadIdx.x; row < rows; row += BLOCK) part += x[row * columns + blockIdx.x];
    parts[threadIdx.x] = part;
    for (int half = BLOCK / 2; half; half /= 2) {
        __syncthreads();
        if (threadIdx.x < half) parts[threadIdx.x] += parts[threadIdx.x + half];
    }
    if (threadIdx.x == 0) sums[blockIdx.x] = parts[0];
}

__global__ void sgd(int n, float rate, float momentum, const float* grads, float* velocity, float* params) {
    const int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i >= n) return;
    velocity[i] = fmaf(momentum, velocity[i], grads[i]);
    params[i] = fmaf(-rate, velocity[i], params[i]);
}

int main(int argc, char** argv) {
    const int steps = argc > 1 ? atoi(argv[1]) : 20, batch = argc > 2 ? atoi(argv[2]) : 64;
    const int widths[] = {3, 32, 64, 64}, strides[] = {1, 2, 2}, pixels = 3 * 32 * 32;
    const float one = 1, zero = 0;
    const cudnnConvolutionFwdAlgo_t forward = CUDNN_CONVOLUTION_FWD_ALGO_IMPLICIT_PRECOMP_GEMM;
    const cudnnConvolutionBwdDataAlgo_t toData = CUDNN_CONVOLUTION_BWD_DATA_ALGO_1;
    const cudnnConvolutionBwdFilterAlgo_t toFilter = CUDNN_CONVOLUTION_BWD_FILTER_ALGO_1;

    cudaStream_t stream;
    cudnnHandle_t dnn;
    cublasHandle_t blas;
    curandGenerator_t generator;
    CHECK(cudaStreamCreate(&stream));
    CHECK(cudnnCreate(&dnn));
    CHECK(cudnnSetStream(dnn, stream));
    CHECK(cublasCreate(&blas));
    CHECK(cublasSetStream(blas, stream));
    CHECK(curandCreateGenerator(&generator, CURAND_RNG_PSEUDO_DEFAULT));
    CHECK(curandSetStream(generator, stream));
    CHECK(curandSetPseudoRandomGeneratorSeed(generator, 1));

    Layer net[LAYERS];
    int n = batch, c = 3, h = 32, w = 32, count = 0;
    size_t size = 0, sizes[3];
    for (int i = 0; i < LAYERS; ++i) {
        Layer* l = net + i;
        CHECK(cudnnCreateTensorDescriptor(&l->xDesc));
        CHECK(cudnnCreateTensorDescriptor(&l->yDesc));
        CHECK(cudnnCreateTensorDescriptor(&l->bDesc));
        CHECK(cudnnCreateFilterDescriptor(&l->wDesc));
        CHECK(cudnnCreateConvolutionDescriptor(&l->conv));
        CHECK(cudnnSetTensor4dDescriptor(l->xDesc, CUDNN_TENSOR_NCHW, CUDNN_DATA_FLOAT, n, c, h, w));
        CHECK(cudnnSetFilter4dDescriptor(l->wDesc, CUDNN_DATA_FLOAT, CUDNN_TENSOR_NCHW, widths[i + 1], c, 3, 3));
        CHECK(cudnnSetConvolution2dDescriptor(l->conv, 1, 1, strides[i], strides[i], 1, 1, CUDNN_CROSS_CORRELATION, CUDNN_DATA_FLOAT));
        CHECK(cudnnGetConvolution2dForwardOutputDim(l->conv, l->xDesc, l->wDesc, &n, &c, &h, &w));
        CHECK(cudnnSetTensor4dDescriptor(l->yDesc, CUDNN_TENSOR_NCHW, CUDNN_DATA_FLOAT, n, c, h, w));
        CHECK(cudnnSetTensor4dDescriptor(l->bDesc, CUDNN_TENSOR_NCHW, CUDNN_DATA_FLOAT, 1, c, 1, 1));
        CHECK(cudnnGetConvolutionForwardWorkspaceSize(dnn, l->xDesc, l->wDesc, l->conv, l->yDesc, forward, sizes));
        CHECK(cudnnGetConvolutionBackwardDataWorkspaceSize(dnn, l->wDesc, l->yDesc, l->conv, l->xDesc, toData, sizes + 1));
        CHECK(cudnnGetConvolutionBackwardFilterWorkspaceSize(dnn, l->xDesc, l->yDesc, l->conv, l->wDesc, toFilter, sizes + 2));
        size = max(max(size, sizes[0]), max(sizes[1], sizes[2]));
        l->channels = c, l->area = h * w, l->outputs = n * c * h * w, l->fanIn = 9 * widths[i];
        l->weights = count, l->biases = count + c * l->fanIn;
        count = l->biases + c;
        CHECK(cudaMalloc(&l->y, 4 * l->outputs));
        CHECK(cudaMalloc(&l->dy, 4 * l->outputs));
    }
    const Layer* last = net + LAYERS - 1;
    const int features = c * h * w, weights = count, biases = count + CLASSES * features;
    count = biases + CLASSES;

    float *params, *grads, *velocity, *images, *scores, *losses, *history;
    void* workspace = NULL;
    CHECK(cudaMalloc(&params, 4 * count));
    CHECK(cudaMalloc(&grads, 4 * count));
    CHECK(cudaMalloc(&velocity, 4 * count));
    CHECK(cudaMalloc(&images, 4 * BATCHES * batch * pixels));
    CHECK(cudaMalloc(&scores, 4 * batch * CLASSES));
    CHECK(cudaMalloc(&losses, 4 * batch));
    CHECK(cudaMalloc(&history, 4 * steps));
    if (size) CHECK(cudaMalloc(&workspace, size));
    CHECK(cudaMemsetAsync(params, 0, 4 * count, stream));
    CHECK(cudaMemsetAsync(velocity, 0, 4 * count, stream));
    for (const Layer* l = net; l <= last; ++l)
        CHECK(curandGenerateNormal(generator, params + l->weights, l->biases - l->weights, 0, sqrt(2.0 / l->fanIn)));
    CHECK(curandGenerateNormal(generator, params + weights, biases - weights, 0, 0.01));
    n = BATCHES * batch * pixels;
    CHECK(curandGenerateNormal(generator, images, n, 0, 1));
    draw_stripes<<<blocks(n), BLOCK, 0, stream>>>(n, pixels, images);

    cudaEvent_t start, stop;
    CHECK(cudaEventCreate(&start));
    CHECK(cudaEventCreate(&stop));
    for (int step = 0; step < steps; ++step) {
        if (step == steps / 2) CHECK(cudaEventRecord(start, stream));  // the first half warms up
        const int first = step % BATCHES * batch;
        const float *input = images + first * pixels, *x = input;
        for (const Layer* l = net; l <= last; ++l) {
            CHECK(cudnnConvolutionForward(dnn, &one, l->xDesc, x, l->wDesc, params + l->weights, l->conv, forward, workspace, size, &zero, l->yDesc, l->y));
            add_bias<<<blocks(l->outputs), BLOCK, 0, stream>>>(l->outputs, l->channels, l->area, LEAKY, params + l->biases, l->y);
            x = l->y;
        }
        CHECK(cublasSgemm(blas, CUBLAS_OP_T, CUBLAS_OP_N, CLASSES, batch, features, &one, params + weights, features, x, features, &zero, scores, CLASSES));
        add_bias<<<blocks(batch * CLASSES), BLOCK, 0, stream>>>(batch * CLASSES, CLASSES, 1, LINEAR, params + biases, scores);
        softmax_loss<<<blocks(batch), BLOCK, 0, stream>>>(batch, first, scores, losses);
        sum_rows<<<1, BLOCK, 0, stream>>>(batch, 1, losses, history + step);

        sum_rows<<<CLASSES, BLOCK, 0, stream>>>(batch, CLASSES, scores, grads + biases);
        CHECK(cublasSgemm(blas, CUBLAS_OP_N, CUBLAS_OP_T, features, CLASSES, batch, &one, x, features, scores, CLASSES, &zero, grads + weights, features));
        CHECK(cublasSgemm(blas, CUBLAS_OP_N, CUBLAS_OP_N, features, batch, CLASSES, &one, params + weights, features, scores, CLASSES, &zero, last->dy, features));
        for (int i = LAYERS - 1; i >= 0; --i) {
            const Layer* l = net + i;
            x = i ? net[i - 1].y : input;
            leaky_gradient<<<blocks(l->outputs), BLOCK, 0, stream>>>(l->outputs, l->y, l->dy);
            CHECK(cudnnConvolutionBackwardBias(dnn, &one, l->yDesc, l->dy, &zero, l->bDesc, grads + l->biases));
            CHECK(cudnnConvolutionBackwardFilter(dnn, &one, l->xDesc, x, l->yDesc, l->dy, l->conv, toFilter, workspace, size, &zero, l->wDesc, grads + l->weights));
            if (i) CHECK(cudnnConvolutionBackwardData(dnn, &one, l->wDesc, params + l->weights, l->yDesc, l->dy, l->conv, toData, workspace, size, &zero, l->xDesc, net[i - 1].dy));
        }
        sgd<<<blocks(count), BLOCK, 0, stream>>>(count, 0.001, 0.9, grads, velocity, params);
    }
    CHECK(cudaEventRecord(stop, stream));
    CHECK(cudaEventSynchronize(stop));
    CHECK(cudaGetLastError());

    float ms, *results = (float*)malloc(4 * steps);
    CHECK(cudaEventElapsedTime(&ms, start, stop));
    CHECK(cudaMemcpy(results, history, 4 * steps, cudaMemcpyDeviceToHost));
    for (int step = 0; step < steps; ++step) printf("loss %.9g\n", results[step]);
    printf("%.4f ms a step\n", ms / (steps - steps / 2));
    return 0;
}
