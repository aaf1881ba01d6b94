// Decides when Python should look at the job's objects, and gets it there safely.
#pragma once

#include <vector>

#include "ledger.h"

namespace stepscope {

struct Milestone {
  uint32_t stack;
  uint64_t count;  // 0: none was reached
};

// Follows one site of the outermost running loop, and fires at its 3rd, 4th, 6th, 8th, 12th, ...
// allocation. Surveys so fall on one point of the step, and ever more rarely.
class Milestones {
 public:
  Milestone check(const std::vector<Site>& sites, uint32_t index);

 private:
  int64_t leader_ = -1;
};

// Callable without the GIL and under an allocator's lock.
void request_survey(Milestone reached);

// These need the GIL. A null `survey` ends the surveys.
void set_survey(void* survey);
void set_frame_hook_switch(void* set_eval_frame);

void forget_survey_threads();

}  // namespace stepscope
