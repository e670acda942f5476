// Collectives on the device. gloo carries the bytes at once, and the checker is told what NCCL would have queued.
#pragma once

#include <c10/core/StreamGuard.h>
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include "operators.h"

namespace simulated {

// As ProcessGroupNCCL's: `wait` holds up the current stream, not the host, and the operands are kept until then.
struct Work : c10d::Work {
  Stream stream;
  Event end;
  std::vector<Tensor> kept;
  std::vector<Tensor> outputs;
  bool blocks_host = false;

  explicit Work(Stream stream) : stream(stream) {}

  // If nobody has waited, NCCL's watchdog keeps the operands until the collective is over.
  ~Work() override {
    for (auto& tensor : kept) record_stream(tensor.storage().data_ptr(), stream);
  }

  bool wait(std::chrono::milliseconds) override {
    end.hold_up(current_stream(stream.device_index()));
    if (blocks_host) end.synchronize();
    kept.clear();
    return true;
  }

  bool isCompleted() override { return end.query(); }
  std::vector<Tensor> result() override { return outputs; }

  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override {
    c10::StreamGuard there(stream);
    auto future = c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors(), std::vector{stream.device()});
    future->markCompleted(IValue(outputs));
    return future;
  }

  c10::intrusive_ptr<c10::ivalue::Future> getFutureResult() override {
    auto future = c10::make_intrusive<c10::ivalue::Future>(c10::AnyEnumType::get());
    future->markCompleted(IValue(static_cast<int64_t>(c10d::WorkResult::SUCCESS)));
    return future;
  }
};

// Each communicator runs its asynchronous collectives on a stream of its own.
Stream stream_of(const c10d::Backend* communicator, DeviceIndex device) {
  static std::map<const c10d::Backend*, c10::StreamId> ids;
  std::lock_guard held(mutex);
  return make_stream(device, ids.try_emplace(communicator, ++last_id).first->second);
}

// Whether all ranks must pass tensors of the same sizes for this parameter.
bool must_match(const std::string& collective, const std::string& parameter) {
  const bool is_input = parameter.starts_with("input");
  if (is_among(collective, {"allgather_", "scatter_"})) return !is_input;
  if (is_among(collective, {"reduce_scatter_", "gather_"})) return is_input;
  return !is_among(collective, {"alltoall_", "alltoall_base_", "barrier"});
}

// NCCL trusts that all ranks enter the same collective, and hangs or mixes up bytes if they do not. Here they compare
// descriptions first.
void check_pairing(c10d::Backend& communicator, const std::string& description) {
  constexpr int64_t LENGTH = 256;
  // The hash stands for whatever is cut off.
  const auto text = c10::str(description.substr(0, LENGTH - 32), " #", std::hash<std::string>{}(description) % 1000000);
  std::vector<Tensor> own{at::zeros({LENGTH}, at::kByte)};
  std::memcpy(own[0].data_ptr(), text.data(), text.size());
  const Tensor all = at::empty({communicator.getSize(), LENGTH}, at::kByte);
  std::vector<std::vector<Tensor>> rows{all.unbind()};
  communicator.allgather(rows, own)->wait();
  for (int rank = 0; rank < communicator.getSize(); ++rank) {
    const std::string theirs = static_cast<const char*>(rows[0][rank].data_ptr());
    if (theirs == text) continue;
    fail(c10::str("mispaired collective: this rank entered ", text, ", and rank ", rank, " of its group ", theirs));
  }
}

bool checks_for_nan() {
  const char* setting = std::getenv("TORCH_NCCL_NAN_CHECK");
  return setting && std::string(setting) == "1";
}

void run_collective(const OperatorHandle& op, Stack* stack) {
  HostCall call(op, stack);
  c10::intrusive_ptr<c10d::Backend> communicator;
  std::vector<Tensor> operands;
  std::vector<Tensor> outputs;
  std::string description = call.name;
  bool is_async = true;
  int64_t bytes[2] = {0, 0};  // of the operands that are only read, and of the others
  Numbers splits;
  for (size_t index = 0; index < call.parameters().size(); ++index) {
    const std::string& parameter = call.parameters()[index].name();
    IValue& argument = call.argument(index);
    if (parameter == "async_op") is_async = argument.toBool();
    if (parameter == "input_split_sizes") splits = argument.toIntVector();
    if (parameter == "root_rank") description += c10::str(" root=", argument.toInt());
    if (parameter == "reduce_op") description += c10::str(" op=", int(argument.toCustomClass<c10d::ReduceOp>()->op_));
    if (parameter == "process_group") {
      // The CPU's kernel asks the group for its CPU backend, so it gets a group in which that is the device's.
      auto group = argument.toCustomClass<c10d::ProcessGroup>();
      auto carrier = c10::make_intrusive<c10d::ProcessGroup>(group->getStore(), group->getRank(), group->getSize());
      communicator = group->getBackend(CUDA);
      carrier->setBackend(at::kCPU, c10d::ProcessGroup::GLOO, communicator);
      argument = IValue(carrier);
    }
    // The schemas of collectives do not say what is written.
    const bool writes = !parameter.starts_with("input") && call.name != "send";
    const bool is_sent = !writes || is_among(call.name, {"allreduce_", "allreduce_coalesced_", "reduce_"});
    argument = map_tensors(argument, [&](const Tensor& tensor) {
      if (!tensor.is_cuda()) fail(c10::str("host tensor in a collective: ", parameter, " of ", call.name));
      TORCH_CHECK(tensor.is_non_overlapping_and_dense(), "Tensors must be contiguous");
      const Tensor alias = call.lend(tensor, writes);
      if (is_sent && checks_for_nan() && alias.isnan().any().item<bool>()) fail("NaN in the input of " + call.name);
      if (must_match(call.name, parameter)) description += c10::str(" ", tensor.scalar_type(), "[", tensor.numel(), "]");
      operands.push_back(tensor);
      bytes[writes] += tensor.nbytes();
      if (writes) outputs.push_back(tensor);
      return alias;
    });
  }
  const bool is_point_to_point = is_among(call.name, {"send", "recv_", "recv_any_source_"});
  if (!is_point_to_point && communicator->getSize() > 1) check_pairing(*communicator, description);

  for (int64_t& split : splits) split *= operands.back().itemsize();
  const Numbers sizes = splits.empty() ? Numbers{std::max(bytes[0], bytes[1])} : splits;
  report("transfer", c10::str(call.name, " ", communicator->getGroupUid()), sizes);

  call.run();
  auto work = c10::make_intrusive<Work>(call.stream());
  IValue& last_result = stack->back();
  if (auto carried = last_result.toCustomClass<c10d::Work>()) carried->wait();
  last_result = IValue(c10::intrusive_ptr<c10d::Work>(work));

  if (is_async) {
    work->stream = stream_of(communicator.get(), call.stream().device_index());
    work->kept = operands;
    Event issued;
    issued.record(call.stream());
    issued.hold_up(work->stream);
  }
  call.accesses.report_on(work->stream, "collective", description);
  work->end.record(work->stream);
  work->outputs = outputs;
  work->blocks_host = call.name == "barrier";
}

}  // namespace simulated
