#include "milestones.h"

#include <Python.h>
#include <pthread.h>
#include <signal.h>
#include <sys/syscall.h>
#include <unistd.h>

namespace stepscope {
namespace {

PyObject* survey = nullptr;
PyObject* set_eval_frame = nullptr;
std::atomic<bool> enabled{false}, wanted{false}, queued{false}, helper_alive{false};
std::atomic<uint32_t> wanted_stack{0};
std::atomic<uint64_t> wanted_count{0};
bool running = false;  // guarded by the GIL

bool is_milestone(uint64_t count) {
  uint64_t odd_part = count >> __builtin_ctzll(count);
  return count >= 3 && odd_part <= 3;
}

// torch.compile would otherwise try to compile the survey's frames.
PyObject* switch_frame_hook(PyObject* hook) {
  PyObject* previous = set_eval_frame ? PyObject_CallOneArg(set_eval_frame, hook) : nullptr;
  if (!previous) PyErr_Clear();
  return previous;
}

// Returns -1 with the exception set if the survey was interrupted, by Ctrl-C for one.
int run_survey() {
  if (running || !survey || !wanted.exchange(false)) return 0;
  running = true;
  PyObject* hook = switch_frame_hook(Py_None);
  PyObject* callable = Py_NewRef(survey);
  PyObject* result =
      PyObject_CallFunction(callable, "IK", wanted_stack.load(), (unsigned long long)wanted_count);
  PyObject *type, *value, *traceback;
  PyErr_Fetch(&type, &value, &traceback);
  Py_DECREF(callable);
  Py_XDECREF(result);
  if (hook) Py_XDECREF(switch_frame_hook(hook));
  Py_XDECREF(hook);
  PyErr_Restore(type, value, traceback);
  running = false;
  return type ? -1 : 0;
}

// Pending calls run on the main thread only, which a server may keep blocked for good.
void* stand_in_for_main_thread(void*) {
  constexpr useconds_t kPatienceMicros = 5000;
  usleep(kPatienceMicros);
  if (enabled && wanted) {
    PyGILState_STATE state = PyGILState_Ensure();
    if (run_survey()) PyErr_Clear();
    PyGILState_Release(state);
  }
  helper_alive = false;
  return nullptr;
}

void start_helper() {
  if (helper_alive.exchange(true)) return;
  sigset_t all, before;  // signals must keep going to the job's own threads
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  pthread_t thread;
  if (pthread_create(&thread, nullptr, stand_in_for_main_thread, nullptr)) {
    helper_alive = false;
  } else {
    pthread_detach(thread);
  }
  pthread_sigmask(SIG_SETMASK, &before, nullptr);
}

}  // namespace

Milestone Milestones::check(const std::vector<Site>& sites, uint32_t index) {
  const Site& site = sites[index];
  if (!site.stack || !is_milestone(site.allocations)) return {};
  if (leader_ >= 0 && leader_ != index) {
    const Site& leader = sites[leader_];
    bool outer_loop = 3 * site.allocations <= 2 * leader.allocations;
    bool new_loop = site.first_block > leader.last_block;
    bool leader_is_over = site.previous_block > leader.last_block &&
        site.last_block - leader.last_block > 3 * (leader.last_block - leader.previous_block) &&
        site.last_block - leader.last_block > 3 * (leader.last_block - leader.first_block) / leader.allocations;
    if (!outer_loop && !new_loop && !leader_is_over) return {};
  }
  leader_ = index;
  return {site.stack, site.allocations};
}

void request_survey(Milestone reached) {
  if (!enabled) return;
  wanted_stack = reached.stack;
  wanted_count = reached.count;
  wanted = true;
  auto pending = [](void*) {
    queued = false;
    return run_survey();
  };
  if (!queued.exchange(true) && Py_AddPendingCall(pending, nullptr)) queued = false;
  if (syscall(SYS_gettid) != getpid()) start_helper();
}

void set_survey(void* callable) {
  enabled = callable != nullptr;
  Py_XSETREF(survey, Py_XNewRef(static_cast<PyObject*>(callable)));
  // The helper must be gone before the interpreter is.
  while (!enabled && helper_alive) {
    Py_BEGIN_ALLOW_THREADS
    usleep(1000);
    Py_END_ALLOW_THREADS
  }
}

void set_frame_hook_switch(void* function) {
  Py_XSETREF(set_eval_frame, Py_XNewRef(static_cast<PyObject*>(function)));
}

// Until the child has a survey of its own.
void forget_survey_threads() { enabled = wanted = helper_alive = running = false; }

}  // namespace stepscope
