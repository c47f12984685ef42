// Calls Tensorwire from C++: an op, an upload, a search and an error.
//
//   make
//   TENSORWIRE_TOKEN=... build/example 127.0.0.1:50051

#include <grpcpp/grpcpp.h>

#include <bit>
#include <chrono>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <iomanip>
#include <iostream>
#include <regex>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "tensorwire/v1/compute.grpc.pb.h"
#include "tensorwire/v1/store.grpc.pb.h"

namespace {

namespace pb = tensorwire::v1;

static_assert(std::endian::native == std::endian::little, "elements are copied as they are");

// 5 MB of float32: more than one message may hold.
constexpr int64_t kRows = 20'000, kFeatures = 64;
constexpr size_t kChunkBytes = 1 << 20;

// Each call needs a context of its own, with the token and a deadline.
struct Call : grpc::ClientContext {
  Call() {
    if (const char* token = std::getenv("TENSORWIRE_TOKEN")) {
      AddMetadata("authorization", std::string("Bearer ") + token);
    }
    set_deadline(std::chrono::system_clock::now() + std::chrono::minutes(2));
  }
};

void Check(const grpc::Status& status) {
  if (status.ok()) return;
  std::cerr << status.error_message() << '\n';
  std::exit(EXIT_FAILURE);
}

std::string_view Bytes(std::span<const float> values) {
  return {reinterpret_cast<const char*>(values.data()), values.size_bytes()};
}

template <typename T>
std::vector<T> Elements(const pb::Tensor& tensor) {
  std::vector<T> elements(tensor.data().size() / sizeof(T));
  std::memcpy(elements.data(), tensor.data().data(), tensor.data().size());
  return elements;
}

pb::Operand Vector(const std::vector<float>& values) {
  pb::Operand operand;
  pb::Tensor& tensor = *operand.mutable_tensor();
  tensor.set_dtype(pb::DATA_TYPE_FLOAT32);
  tensor.add_shape(values.size());
  tensor.set_data(std::string(Bytes(values)));
  return operand;
}

// Uploads a matrix: a header that describes it, and then its bytes in chunks.
pb::StoredTensor Put(pb::StoreService::Stub& store, const std::string& name,
                     std::span<const float> values, int64_t columns) {
  pb::PutRequest message;
  message.mutable_header()->set_name(name);
  pb::Tensor& tensor = *message.mutable_header()->mutable_tensor()->mutable_tensor();
  tensor.set_dtype(pb::DATA_TYPE_FLOAT32);
  tensor.add_shape(values.size() / columns);
  tensor.add_shape(columns);
  tensor.set_stream_id(1);

  Call call;
  pb::PutResponse response;
  const auto stream = store.Put(&call, &response);
  // A write fails once the server has ended the call, and Finish tells why.
  bool open = stream->Write(message);
  const std::string_view data = Bytes(values);
  for (size_t at = 0; open && at < data.size(); at += kChunkBytes) {
    message.mutable_chunk()->set_stream_id(1);
    message.mutable_chunk()->set_data(std::string(data.substr(at, kChunkBytes)));
    open = stream->Write(message);
  }
  stream->WritesDone();
  Check(stream->Finish());
  return response.stored();
}

void PrintSimilarity(pb::ComputeService::Stub& compute) {
  pb::CosSimRequest request;
  *request.mutable_x() = Vector({3, 4});
  *request.mutable_y() = Vector({4, 3});
  Call call;
  pb::CosSimResponse response;
  Check(compute.CosSim(&call, request, &response));
  std::cout << "similarity " << Elements<float>(response.similarity())[0] << '\n';
}

// Prints the three rows nearest to `query`, or the reason that the server refused.
void PrintNearest(pb::ComputeService::Stub& compute, const std::string& corpus,
                  const std::vector<float>& query) {
  pb::KnnRequest request;
  *request.mutable_queries() = Vector(query);
  request.mutable_corpus()->set_stored(corpus);
  request.set_k(3);
  Call call;
  pb::KnnResponse response;
  const grpc::Status status = compute.Knn(&call, request, &response);

  const auto& trailers = call.GetServerTrailingMetadata();
  if (const auto reason = trailers.find("tensorwire-reason"); reason != trailers.end()) {
    std::cout << "status " << status.error_code() << ", reason " << reason->second << '\n';
    return;
  }
  Check(status);
  const auto indices = Elements<int64_t>(response.indices());
  const auto distances = Elements<float>(response.distances());
  for (size_t i = 0; i < indices.size(); ++i) {
    std::cout << "row " << indices[i] << " at " << distances[i] << '\n';
  }
}

}  // namespace

int main(int argc, char** argv) {
  if (argc != 2) {
    std::cerr << "usage: example HOST:PORT\n";
    return EXIT_FAILURE;
  }
  // The token must not cross a network in the clear.
  const std::regex on_this_machine(R"(unix:.*|(localhost|127\.0\.0\.1|\[::1\]):\d+)");
  const auto security = std::regex_match(argv[1], on_this_machine)
                            ? grpc::InsecureChannelCredentials()
                            : grpc::SslCredentials({});
  const auto channel = grpc::CreateChannel(argv[1], security);
  const auto compute = pb::ComputeService::NewStub(channel);
  const auto store = pb::StoreService::NewStub(channel);
  std::cout << std::fixed << std::setprecision(4);

  PrintSimilarity(*compute);

  std::vector<float> corpus(kRows * kFeatures);
  for (int64_t i = 0; i < kRows * kFeatures; ++i) corpus[i] = i * i % 1'000'003 / 1'000'003.0f;
  const pb::StoredTensor stored = Put(*store, "corpus", corpus, kFeatures);
  std::cout << "stored " << stored.shape(0) << " x " << stored.shape(1) << '\n';

  const std::vector<float> last_row(corpus.end() - kFeatures, corpus.end());
  PrintNearest(*compute, "corpus", last_row);
  PrintNearest(*compute, "missing", last_row);
}
