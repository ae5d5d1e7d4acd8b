// The fast path of a rule on values. It does for an ordinary call what `checks/handlers.py` and `enforcing.py` do.
#pragma once

#include <ATen/EmptyTensor.h>

#include "policy.h"
#include "records.h"

namespace front {

// Beyond this many, reading the values takes longer than the Python rule, which leaves them to the CPU's kernel.
constexpr int64_t MOST_TO_READ_NEEDLESSLY = 1 << 13;

class ValueFastPath {
 public:
  explicit ValueFastPath(const py::object& hook)
      : rule_name_(hook.attr("rule_name")),
        unless_(hook.attr("unless")),
        could_not_check_(hook.attr("could_not_check")),
        cpu_kernel_is_the_check_(hook.attr("cpu_kernel_is_the_check").cast<bool>()),
        kernel_asserts_(hook.attr("kernel_asserts").cast<bool>()),
        records_(hook) {
    for (const py::handle range : hook.attr("ranges")) {
      ranges_.emplace_back(py::reinterpret_borrow<py::object>(range), hook.attr("position"));
    }
  }

  // If it passes, the call has been counted, and `recorded` has the copies that nothing has waited for.
  bool passes(Arguments arguments, bool is_on_cpu, Copies& recorded) {
    const Gil gil;
    const py::object policy = policy_for(rule_name_);
    const bool kernel_checks = is_on_cpu && cpu_kernel_is_the_check_;
    if (policy.is_none() || (!kernel_checks && is_in_backward() && says_yes(LINK(is_called_by_the_engine)))) {
      return true;
    }
    const Pause pause;
    const at::AutoDispatchBelowADInplaceOrView no_views_or_versions;
    try {
      Checks checks;
      for (const Range& range : ranges_) {
        if (!add_checks(range, arguments, checks)) return false;
      }
      for (auto check = checks.begin(); check != checks.end();) {
        if (check->values.is_cpu() && !holds_on_cpu(*check, kernel_checks)) return false;
        check = check->values.is_cpu() ? checks.erase(check) : check + 1;
      }
      if (!checks.empty() && !passes_on_gpu(checks, policy, recorded)) return false;
    } catch (const std::exception&) {
      recorded.clear();
      count_check(policy, rule_name_);
      could_not_check_(policy, caught_error().value());  // which raises unless the call can go on unchecked
      return true;
    }
    count_check(policy, rule_name_);
    return true;
  }

  // In a `catch`, after the op has failed.
  [[noreturn]] static void answer_for(const Copies& recorded) {
    const Gil gil;
    const py::error_already_set error = caught_error();
    py::list first_words;
    for (const Copy& copy : recorded) first_words.append(copy.first_word);
    LINK(answer_for)(recorded.front().source.get_device(), first_words, error.value());
    throw error;
  }

 private:
  static bool holds_on_cpu(const Check& check, bool kernel_checks) {
    if (check.compacted.numel() <= MOST_TO_READ_NEEDLESSLY) return holds(check, check.compacted);
    const py::gil_scoped_release no_gil;
    return !kernel_checks && holds(check, check.range->ascends ? check.compacted : extremes_of(check));
  }

  bool passes_on_gpu(const Checks& checks, py::handle policy, Copies& recorded) {
    if (any_says_yes(LINK(UNUSUAL_ON_A_GPU)) || any_says_yes(unless_)) return false;
    for (const Check& check : checks) {
      const bool needs_more_than_a_copy = check.range->ascends && is_large(check);
      if (needs_more_than_a_copy || check.values.device() != checks.front().values.device()) return false;
    }
    if (py::bool_(ATTRIBUTE(policy, wait))) return hold_after_a_wait(checks, policy);
    return kernel_asserts_ && py::bool_(ATTRIBUTE(LINK(postmortem), is_armed)) && record(checks, recorded);
  }

  static void add_copies(const Checks& checks, at::Tensor (*of_a_large_one)(const Check&), Copies& copies) {
    for (const Check& check : checks) {
      copies.push_back({check.compacted, at::Tensor()});
      if (is_large(check)) {
        const py::gil_scoped_release no_gil;
        copies.back().source = of_a_large_one(check);
      }
    }
  }

  // All but the last go through the ring, so that there is one sync however many there are.
  bool hold_after_a_wait(const Checks& checks, py::handle policy) const {
    Copies copies;
    add_copies(checks, extremes_of, copies);
    Copy last = copies.pop_back_val();
    if (!copies.empty() && !reserve(copies, RecordOfEach(copies.size(), py::none()))) return false;
    {
      const py::gil_scoped_release no_gil;
      for (Copy& copy : copies) copy.start(/*is_waited_for=*/false);
      last.destination = at::detail::empty_cpu(last.source.sizes(), last.source.scalar_type());
      last.start(/*is_waited_for=*/true);
      copies.push_back(std::move(last));
      for (size_t at = 0; at < checks.size(); ++at) {
        if (!holds(checks[at], copies[at].destination)) return false;
      }
    }
    count_wait(policy, rule_name_, site());
    return true;
  }

  bool record(const Checks& checks, Copies& copies) {
    add_copies(checks, digest_of, copies);
    const CallSite call_site;
    RecordOfEach records;
    for (const Check& check : checks) records.push_back(records_.of(check, call_site));
    if (!reserve(copies, records)) return false;
    const py::gil_scoped_release no_gil;
    for (Copy& copy : copies) copy.start(/*is_waited_for=*/false);
    return true;
  }

  const py::object rule_name_;
  const py::tuple unless_;
  const py::object could_not_check_;
  const bool cpu_kernel_is_the_check_, kernel_asserts_;
  std::vector<Range> ranges_;
  Records records_;
};

}  // namespace front
