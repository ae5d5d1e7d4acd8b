// The settings in force, and the counts of their reports. They stay in Python, so all of this needs the GIL.
#pragma once

#include <torch/csrc/autograd/graph_task.h>

#include "python.h"

namespace front {

// True within an op that the front has passed. The guard is paused there, so that the ops inside torch's kernel are not
// checked again.
inline thread_local bool is_paused = false;

class Pause {
 public:
  Pause() { is_paused = true; }
  ~Pause() { is_paused = was_paused_; }

 private:
  const bool was_paused_ = is_paused;
};

inline bool is_in_backward() { return torch::autograd::get_current_graph_task_id() != -1; }

// As `calls.current_policy`, but None also if the policy skips this rule.
inline py::object policy_for(py::handle rule_name) {
  py::object policy;
  if (is_in_backward()) {
    policy = LINK(current_policy)();
  } else {
    PyObject* value = nullptr;
    PyContextVar_Get(LINK(blocks).ptr(), nullptr, &value);
    const py::tuple blocks = checked(value);
    policy = blocks.empty() ? ATTRIBUTE(LINK(policy), default) : ATTRIBUTE(blocks[blocks.size() - 1], policy);
  }
  const bool applies = !policy.is_none() && !PySet_Contains(py::object(ATTRIBUTE(policy, skip)).ptr(), rule_name.ptr());
  return applies ? policy : py::none();
}

inline void add_one(const py::object& counts, py::handle key) { counts[key] = py::int_(as_int(counts[key]) + 1); }

inline void count_check(py::handle policy, py::handle rule_name) {
  for (const py::handle report : py::tuple(ATTRIBUTE(policy, reports))) add_one(ATTRIBUTE(report, _checks), rule_name);
}

inline void count_wait(py::handle policy, py::handle rule_name, py::handle site) {
  const py::tuple key = py::make_tuple(rule_name, site);
  for (const py::handle report : py::tuple(ATTRIBUTE(policy, reports))) add_one(ATTRIBUTE(report, _waits), key);
}

}  // namespace front
