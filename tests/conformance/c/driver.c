/* The C driver's loop, its objects and its answers. */
#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "call.h"

static Object* objects;
static FILE* answer;

void give_up(const char* what, const char* which) {
  fprintf(stderr, "%s: %s\n", what, which);
  exit(EXIT_FAILURE);
}

static Object** link_to(const char* name) {
  Object** link = &objects;
  while (*link != NULL && strcmp((*link)->name, name) != 0) {
    link = &(*link)->next;
  }
  return link;
}

Object* named(const char* name) {
  if (name == NULL || *link_to(name) == NULL) {
    give_up("no such object", name != NULL ? name : "on");
  }
  return *link_to(name);
}

Object* target(const Call* call) { return named(text(call, "on")); }

static void drop(const char* name) {
  Object** link = link_to(name);
  Object* object = *link;
  if (object != NULL) {
    *link = object->next;
    if (object->release != NULL) {
      object->release(object);
    }
    call_release(object->call);
  }
}

Object* keep(Call* call, const char* name, void* handle, void (*release)(Object* object)) {
  drop(name);
  Object* object = allocate(call, sizeof *object);
  *object = (Object){objects, name, call, handle, release};
  ++call->users;
  objects = object;
  return object;
}

void say(const char* format, ...) {
  va_list values;
  va_start(values, format);
  vfprintf(answer, format, values);
  va_end(values);
}

void say_bytes(const void* data, uint64_t size) {
  static const char digits[] = "0123456789abcdef";
  say("x");
  for (const uint8_t* byte = data; size != 0; ++byte, --size) {
    putc_unlocked(digits[*byte >> 4], answer);
    putc_unlocked(digits[*byte & 15], answer);
  }
}

void say_integers(const char* key, const void* values, uint64_t count) {
  say(" %s=", key);
  for (uint64_t i = 0; i < count; ++i) {
    say("%s%" PRIu64, i == 0 ? "" : ",", ((const uint64_t*)values)[i]);
  }
}

void say_memory(const char* key, Tensors shown) {
  say(" %s=", key);
  for (uint64_t i = 0; i < shown.count; ++i) {
    say("%s", i == 0 ? "" : ",");
    say_bytes(shown.views[i].data, shown.sizes[i]);
  }
}

void say_tensors(const char* key, const pushmesh_tensor* views, uint64_t count, int with_data) {
  say(" %s=", key);
  for (uint64_t i = 0; i < count; ++i) {
    char dtype[32];
    pushmesh_dtype_name(views[i].dtype, dtype, sizeof dtype);
    say("%s%s/", i == 0 ? "" : ",", dtype);
    for (int32_t axis = 0; axis < views[i].ndim; ++axis) {
      say("%s%" PRId64, axis == 0 ? "" : "x", views[i].shape[axis]);
    }
    uint64_t size = 0;
    if (with_data && pushmesh_tensor_bytes(&views[i], &size, NULL) == PUSHMESH_OK) {
      say("/");
      say_bytes((const char*)views[i].data + views[i].byte_offset, size);
    }
  }
}

static void say_error(const pushmesh_error* error) {
  say(" code=");
  for (const char* at = pushmesh_status_name(pushmesh_error_code(error)); *at != '\0'; ++at) {
    say("%c", *at == ' ' ? '_' : *at);
  }
  say(" role=%s rank=%d message=", pushmesh_role_name(pushmesh_error_peer_role(error)),
      pushmesh_error_peer_rank(error));
  say_bytes(pushmesh_error_message(error), strlen(pushmesh_error_message(error)));
}

static pushmesh_status run(Call* call, pushmesh_error** error) {
  static const Verb* const tables[] = {node_verbs, exchange_verbs, collective_verbs,
                                       op_verbs,   pool_verbs,     store_verbs};
  if (is(call, "drop")) {
    drop(text(call, "on"));
    return PUSHMESH_OK;
  }
  if (is(call, "about")) {
    say(" version=%s", pushmesh_version());
    return PUSHMESH_OK;
  }
  for (size_t i = 0; i < sizeof tables / sizeof(const Verb*); ++i) {
    for (const Verb* verb = tables[i]; verb->name != NULL; ++verb) {
      if (strcmp(verb->name, call->verb) == 0) {
        return verb->run(call, error);
      }
    }
  }
  give_up("unknown verb", call->verb);
}

int main(void) {
  char* line = NULL;
  size_t capacity = 0;
  while (getline(&line, &capacity, stdin) > 0) {
    line[strcspn(line, "\n")] = '\0';
    char* said = NULL;
    size_t size = 0;
    answer = open_memstream(&said, &size);
    Call* call = call_parse(line);
    pushmesh_error* error = NULL;
    const pushmesh_status status = run(call, &error);
    if (status != PUSHMESH_OK) {
      say_error(error);
    }
    pushmesh_error_release(error);
    call_release(call);
    fclose(answer);
    printf("%s%s\n", status == PUSHMESH_OK ? "ok" : "error", said);
    fflush(stdout);
    free(said);
  }
  while (objects != NULL) {
    drop(objects->name);
  }
  free(line);
  return EXIT_SUCCESS;
}
