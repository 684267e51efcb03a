/* One command of the C driver: its words, its memory, and its answer. ../README.md has the verbs.
 */
#ifndef CONFORMANCE_CALL_H
#define CONFORMANCE_CALL_H

#include <stddef.h>
#include <stdint.h>

#include "pushmesh/pushmesh.h"

enum { MOST_WORDS = 32 };

typedef struct Tensors {
  uint64_t count;
  pushmesh_tensor* views;
  uint64_t* sizes; /* Of the memory that the answer shows. */
} Tensors;

typedef struct List {
  uint64_t count;
  char** items;
} List;

typedef struct Call Call;

/* Something with a name. It keeps the call that made it, and so that call's memory. */
typedef struct Object {
  struct Object* next;
  const char* name;
  Call* call;
  void* handle;
  void (*release)(struct Object* object);
  void (*close)(struct Object* object);
  pushmesh_node* node;
} Object;

struct Call {
  const char* verb;
  int count;
  const char* keys[MOST_WORDS];
  const char* values[MOST_WORDS];
  void* blocks;
  int users;
  Tensors in;
  Tensors out;
  pushmesh_group* group;
  pushmesh_queue* queue;
  pushmesh_op* op;
  void (*report)(Call* call); /* Writes the answer of an operation that has succeeded. */
};

typedef struct Verb {
  const char* name;
  pushmesh_status (*run)(Call* call, pushmesh_error** error);
} Verb;

/* Each ends with a verb that has no name. */
extern const Verb node_verbs[], exchange_verbs[], collective_verbs[], op_verbs[], pool_verbs[],
    store_verbs[];

#define TRY(call)                         \
  do {                                    \
    const pushmesh_status tried = (call); \
    if (tried != PUSHMESH_OK) {           \
      return tried;                       \
    }                                     \
  } while (0)

__attribute__((noreturn)) void give_up(const char* what, const char* which);

/* call.c: reading. All memory lasts as long as the call. An absent key gives NULL, 0 or nothing. */
Call* call_parse(const char* line);
void call_release(Call* call);
void* allocate(Call* call, size_t size);
int is(const Call* call, const char* verb);
const char* text(const Call* call, const char* key);
int64_t integer(const Call* call, const char* key);
double real(const Call* call, const char* key, double absent);
int choice(const Call* call, const char* key, const char* const* names);
List list(Call* call, const char* key);
int64_t* integers(Call* call, const char* key, uint64_t* count);
int32_t* ranks(Call* call, const char* key, uint64_t* count);
char* bytes(Call* call, const char* key, uint64_t* size);
Tensors tensors(Call* call, const char* key);

/* driver.c: objects, and the answer. */
Object* named(const char* name);
Object* target(const Call* call);
Object* keep(Call* call, const char* name, void* handle, void (*release)(Object* object));
__attribute__((format(printf, 1, 2))) void say(const char* format, ...);
void say_bytes(const void* data, uint64_t size);
void say_integers(const char* key, const void* values, uint64_t count);
void say_memory(const char* key, Tensors shown);
void say_tensors(const char* key, const pushmesh_tensor* views, uint64_t count, int with_data);

/* ops.c: the options of a submission, where its handle goes, and what follows it. */
pushmesh_status read_options(Call* call, pushmesh_op_options* options, pushmesh_error** error);
pushmesh_op** handle_if_asynchronous(Call* call);
pushmesh_status conclude(Call* call, void (*report)(Call* call), pushmesh_error** error);

#endif
