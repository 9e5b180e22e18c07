// Linear regression on GPUs with cuBLAS. The weights and the gradient never leave the device.

#include <cublas_v2.h>
#include <cuda_runtime_api.h>

#include <algorithm>
#include <cmath>
#include <limber/limber.hpp>
#include <memory>
#include <random>
#include <vector>

namespace {

constexpr int kFeatures = 64;
constexpr int kRow = kFeatures + 1;  // a sample's features, then its target
constexpr int kMaxLocalBatch = 128;

void check(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(cudaGetErrorString(status));
}

void check(cublasStatus_t status) {
  if (status != CUBLAS_STATUS_SUCCESS) throw std::runtime_error(cublasGetStatusString(status));
}

float true_weight(int feature) {
  return std::sin(static_cast<float>(feature));
}

struct Samples {
  [[nodiscard]] static std::int64_t size() { return 16384; }

  [[nodiscard]] static std::vector<float> fetch(std::span<const std::int64_t> indices) {
    std::vector<float> rows;
    for (const std::int64_t index : indices) {
      std::mt19937_64 random(index);
      std::normal_distribution<float> normal;
      float target = 0;
      for (int feature = 0; feature < kFeatures; ++feature) {
        target += true_weight(feature) * rows.emplace_back(normal(random));
      }
      rows.push_back(target);
    }
    return rows;
  }
};

using DeviceArray = std::unique_ptr<float, decltype(&cudaFree)>;

DeviceArray zeros(std::size_t count) {
  void* memory = nullptr;
  check(cudaMalloc(&memory, count * sizeof(float)));
  DeviceArray array(static_cast<float*>(memory), cudaFree);
  check(cudaMemset(memory, 0, count * sizeof(float)));
  return array;
}

// All of its work is on the default stream.
class Model {
 public:
  static constexpr std::size_t kBytes = kFeatures * sizeof(float);

  Model() { check(cublasCreate(&blas_)); }
  Model(const Model&) = delete;
  Model& operator=(const Model&) = delete;
  ~Model() { cublasDestroy(blas_); }

  [[nodiscard]] float* weights() const { return weights_.get(); }

  /// The gradient of the mean of (prediction − target)² / 2.
  void backward(const std::vector<float>& rows, void* gradient) {
    const int count = static_cast<int>(rows.size()) / kRow;
    const float zero = 0, one = 1, minus_one = -1, mean = 1 / static_cast<float>(count);
    check(cudaMemcpyAsync(batch_.get(), rows.data(), rows.size() * sizeof(float),
                          cudaMemcpyHostToDevice));
    // To cuBLAS each sample is a column.
    check(cublasScopy(blas_, count, batch_.get() + kFeatures, kRow, errors_.get(), 1));
    check(cublasSgemv(blas_, CUBLAS_OP_T, kFeatures, count, &one, batch_.get(), kRow, weights(), 1,
                      &minus_one, errors_.get(), 1));
    check(cublasSgemv(blas_, CUBLAS_OP_N, kFeatures, count, &mean, batch_.get(), kRow,
                      errors_.get(), 1, &zero, static_cast<float*>(gradient), 1));
  }

  void update(const void* gradient, double rate) {
    const auto factor = static_cast<float>(-rate);
    check(cublasSaxpy(blas_, kFeatures, &factor, static_cast<const float*>(gradient), 1, weights(),
                      1));
  }

  [[nodiscard]] float largest_error() const {
    std::vector<float> learnt(kFeatures);
    check(cudaMemcpy(learnt.data(), weights(), kBytes, cudaMemcpyDeviceToHost));
    float largest = 0;
    for (int feature = 0; feature < kFeatures; ++feature) {
      largest = std::max(largest, std::abs(learnt[feature] - true_weight(feature)));
    }
    return largest;
  }

 private:
  DeviceArray weights_ = zeros(kFeatures);
  DeviceArray batch_ = zeros(kMaxLocalBatch * kRow);
  DeviceArray errors_ = zeros(kMaxLocalBatch);
  cublasHandle_t blas_ = nullptr;
};

void train(limber::Job& job) {
  Samples samples;
  limber::select_gpu(job);  // before anything is allocated
  Model model;
  limber::DeviceMemory weights(job, model.weights(), Model::kBytes);
  const auto saved_weights = job.track("weights", weights);
  limber::Gradients grads(job, kFeatures, {.device = limber::Device::kCuda});
  limber::DataLoader loader(job, "train", samples,
                            {.batch_size = 256, .max_local_batch_size = kMaxLocalBatch});

  for (int epoch : job.epochs(3)) {
    for (auto& step : loader) {
      model.backward(step.batch(), grads.data());  // only queues the work
      if (step.reduce(grads)) model.update(grads.data(), 0.1 * step.lr_factor());
    }
    job.log("epoch {}: largest error {:.6f}", epoch, model.largest_error());
  }
}

}  // namespace

int main() {
  return limber::run(train);
}
