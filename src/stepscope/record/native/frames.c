// The only file that knows CPython's frame layout. It is C because the internal headers are.
#define Py_BUILD_CORE_MODULE
#include <Python.h>
#include <frameobject.h>
#if PY_VERSION_HEX >= 0x030e0000
#include <internal/pycore_interpframe.h>
#elif PY_VERSION_HEX >= 0x030b0000
#include <internal/pycore_frame.h>
#endif

#include "frames.h"

// The walk reads frames only: looking into their code objects would miss the cache.
#if PY_VERSION_HEX >= 0x030b0000
typedef _PyInterpreterFrame Frame;
#define PREVIOUS(frame) ((frame)->previous)
#define FIRST_POSITION(code) ((size_t)((PyCodeObject*)(code))->co_code_adaptive)
#else
typedef PyFrameObject Frame;
#define PREVIOUS(frame) ((frame)->f_back)
#define FIRST_POSITION(code) 0
#endif

#if PY_VERSION_HEX >= 0x030d0000
#define POSITION(frame) ((frame)->instr_ptr)
#elif PY_VERSION_HEX >= 0x030b0000
#define POSITION(frame) ((frame)->prev_instr)
#else
#define POSITION(frame) ((frame)->f_lasti * 2)
#endif

// The interpreter's own entry frames.
#if PY_VERSION_HEX >= 0x030e0000
#define HIDDEN(frame) ((frame)->owner >= FRAME_OWNED_BY_INTERPRETER)
#elif PY_VERSION_HEX >= 0x030c0000
#define HIDDEN(frame) ((frame)->owner == FRAME_OWNED_BY_CSTACK)
#else
#define HIDDEN(frame) 0
#endif

#if PY_VERSION_HEX >= 0x030d0000
#define TOP(thread) ((thread)->current_frame)
#define CODE(frame) _PyFrame_GetCode(frame)
#elif PY_VERSION_HEX >= 0x030b0000
#define TOP(thread) ((thread)->cframe->current_frame)
#define CODE(frame) ((frame)->f_code)
#else
#define TOP(thread) ((thread)->frame)
#define CODE(frame) ((frame)->f_code)
#endif

#if PY_VERSION_HEX >= 0x030e0000
#define FIRST_LOCAL(frame) PyStackRef_AsPyObjectBorrow((frame)->localsplus[0])
#elif PY_VERSION_HEX >= 0x030b0000
#define FIRST_LOCAL(frame) ((frame)->localsplus[0])
#else
#define FIRST_LOCAL(frame) ((frame)->f_localsplus[0])
#endif

void* python_thread(void) { return PyGILState_GetThisThreadState(); }

RawFrame read_top_frame(void* state) {
  Frame* frame = state ? TOP((PyThreadState*)state) : NULL;
  return frame && !HIDDEN(frame) ? (RawFrame){CODE(frame), (size_t)POSITION(frame)} : (RawFrame){0};
}

int read_frames(void* state, RawFrame* frames, int capacity, const void* module_code, void** module) {
  PyThreadState* thread = state;
  int count = 0;
  *module = NULL;
  for (Frame* frame = thread ? TOP(thread) : NULL; frame && count < capacity; frame = PREVIOUS(frame)) {
    if (HIDDEN(frame)) continue;
    frames[count].code = CODE(frame);
    frames[count].position = (size_t)POSITION(frame);
    if (frames[count].code == module_code && !*module) *module = FIRST_LOCAL(frame);
    ++count;
  }
  return count;
}

// PyUnicode_AsUTF8 may allocate, which needs the GIL.
static void encode(PyObject* text, char* out, size_t capacity) {
  const char* limit = out + capacity - 5;
  for (Py_ssize_t i = 0; i < PyUnicode_GET_LENGTH(text) && out < limit; ++i) {
    Py_UCS4 c = PyUnicode_READ_CHAR(text, i);
    if (c >= 0xd800 && c < 0xe000) c = 0xfffd;
    int more = (c >= 0x80) + (c >= 0x800) + (c >= 0x10000);
    *out++ = (char)(more ? (0xff80 >> more) | (c >> (6 * more)) : c);
    while (more--) *out++ = (char)(0x80 | ((c >> (6 * more)) & 0x3f));
  }
  *out = 0;
}

void read_file_name(void* code, char* out, size_t capacity) {
  encode(((PyCodeObject*)code)->co_filename, out, capacity);
}

void read_function_name(void* code, char* out, size_t capacity) {
  encode(((PyCodeObject*)code)->co_name, out, capacity);
}

int read_offset(RawFrame frame) { return (int)(frame.position - FIRST_POSITION(frame.code)); }

int read_line(RawFrame frame) { return PyCode_Addr2Line(frame.code, read_offset(frame)); }

const char* read_type_name(void* object) { return Py_TYPE((PyObject*)object)->tp_name; }

static destructor destroy_code;
static void (*on_code_death)(void*);

static void announce_and_destroy(PyObject* code) {
  on_code_death(code);
  destroy_code(code);
}

void watch_code_deaths(void (*callback)(void*)) {
  on_code_death = callback;
  destroy_code = PyCode_Type.tp_dealloc;
  PyCode_Type.tp_dealloc = announce_and_destroy;
}
