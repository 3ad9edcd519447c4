#include "proto/request.h"

#include <argz.h>
#include <envz.h>
#include <inttypes.h>
#include <limits.h>
#include <stdlib.h>

#include "common/sys/text.h"
#include "proto/page.h"

enum { MAX_DEVICE_NODES = 1024 };

enum shape { FLAG, NUMBER, TEXT, CPUS, VARIABLES, DEVICE_NODES, LAUNCHER, KIND, JOB };

/* One table drives both decoding and encoding. */
struct field {
    const char *name;
    size_t offset, size;
    enum shape shape;
    int minimum, maximum; /* a number below the minimum is not stated */
};

#define MEMBER_OF(type, member) #member, offsetof(type, member), sizeof((type *)0)->member
#define FIELD(member) MEMBER_OF(struct request, member)

static const struct field request_fields[] = {
    {FIELD(kind), KIND},
    {FIELD(job), JOB},
    {FIELD(name), TEXT},
    {FIELD(command), TEXT},
    {FIELD(note), TEXT},
    {FIELD(device), TEXT},
    {FIELD(environment), VARIABLES},
    {FIELD(device_nodes), DEVICE_NODES},
    {FIELD(affinity), CPUS},
    {FIELD(inherits_affinity), FLAG},
    {FIELD(placed), FLAG},
    {FIELD(launcher), LAUNCHER},
    {FIELD(ranks), NUMBER, 1, MAX_RANKS},
    {FIELD(threads), NUMBER, 1, MAX_THREADS},
    {FIELD(rank), NUMBER, 0, MAX_RANKS - 1},
    {FIELD(running), NUMBER, 0, MAX_THREADS},
    {FIELD(rank_per_device), FLAG},
    {FIELD(script), FLAG},
    {FIELD(guessed), FLAG},
    {FIELD(execed), FLAG},
    {FIELD(elastic), FLAG},
    {FIELD(unbound), FLAG},
    {FIELD(provisional), FLAG},
    {FIELD(no_loans), FLAG},
    {nullptr},
};
static const struct field launcher_fields[] = {
    {MEMBER_OF(struct request_launcher, pid), NUMBER, 0, INT_MAX},
    {MEMBER_OF(struct request_launcher, environment), VARIABLES},
    {MEMBER_OF(struct request_launcher, affinity), CPUS},
    {nullptr},
};
static const char *const kinds[] = {
    [REQUEST_LIBRARY] = "library", [REQUEST_RUN] = "run", [REQUEST_FOUND] = "found"};

const char *variables_get(const struct strings *variables, const char *name)
{
    return envz_get(variables->text, variables->length, name);
}

void variables_set(struct strings *variables, const char *name, const char *value)
{
    char inert[MAX_VALUE_BYTES];
    envz_add(&variables->text, &variables->length, name, text_copy_inert(inert, sizeof inert, value));
}

char *job_id_format(uint64_t job, char text[JOB_ID_SIZE])
{
    sprintf(text, "%016" PRIx64, job);
    return text;
}

uint64_t job_id_parse(const char *text)
{
    bool valid = text && strspn(text, "0123456789abcdef") == JOB_ID_SIZE - 1 && !text[JOB_ID_SIZE - 1];
    return valid ? strtoull(text, nullptr, 16) : 0;
}

struct decoder {
    struct request *request;
    bool (*wanted)(const char *name);
};

static bool decode_variables(const struct decoder *decoder, struct strings *variables, const json_t *json)
{
    const char *name;
    json_t *value;
    json_object_foreach((json_t *)json, name, value) {
        if (!json_is_string(value))
            return false;
        if (decoder->wanted(name))
            variables_set(variables, name, json_string_value(value));
    }
    return json_is_object(json);
}

static bool decode_device_nodes(struct request *request, const json_t *json)
{
    size_t index;
    json_t *name;
    json_array_foreach(json, index, name) {
        if (!json_is_string(name) || index == MAX_DEVICE_NODES)
            return false;
        argz_add(&request->device_nodes.text, &request->device_nodes.length, json_string_value(name));
    }
    return request->lists_device_nodes = json_is_array(json);
}

static const char *decode_object(const struct decoder *decoder, void *object, const struct field *fields,
                                 const json_t *json);

static bool decode_field(const struct decoder *decoder, void *place, const struct field *field,
                         const json_t *json)
{
    const char *text = json_string_value(json);
    json_int_t number = json_integer_value(json);
    switch (field->shape) {
    case FLAG:
        *(bool *)place = json_is_true(json);
        return json_is_boolean(json);
    case NUMBER:
        *(int *)place = (int)number;
        return json_is_integer(json) && number >= field->minimum && number <= field->maximum;
    case TEXT:
        return text && text_copy_inert(place, field->size, text);
    case CPUS:
        return text && cpuset_parse(place, text) == 0;
    case VARIABLES:
        return decode_variables(decoder, place, json);
    case DEVICE_NODES:
        return decode_device_nodes(decoder->request, json);
    case LAUNCHER:
        return !decode_object(decoder, place, launcher_fields, json);
    case JOB:
        return (*(uint64_t *)place = job_id_parse(text)) != 0;
    case KIND:
        for (enum request_kind kind = 0; text && kind <= REQUEST_FOUND; kind++)
            if (strcmp(text, kinds[decoder->request->kind = kind]) == 0)
                return true;
    }
    return false;
}

static const char *decode_object(const struct decoder *decoder, void *object, const struct field *fields,
                                 const json_t *json)
{
    if (!json_is_object(json))
        return "request";
    for (; fields->name; fields++) {
        const json_t *value = json_object_get(json, fields->name);
        if (value && !json_is_null(value) &&
            !decode_field(decoder, (char *)object + fields->offset, fields, value))
            return fields->name;
    }
    return nullptr;
}

const char *request_decode(struct request *request, const json_t *json, bool (*wanted)(const char *name))
{
    return decode_object(&(struct decoder){request, wanted}, request, request_fields, json);
}

static json_t *encode_variables(const struct strings *variables)
{
    json_t *json = json_object();
    FOREACH_STRING(assignment, variables) {
        char name[NAME_SIZE];
        int length = (int)strcspn(assignment, "=");
        snprintf(name, sizeof name, "%.*s", length, assignment);
        json_object_set_new(json, name, json_string(assignment + length + 1));
    }
    return json;
}

static json_t *encode_device_nodes(const struct strings *names)
{
    json_t *json = json_array();
    FOREACH_STRING(name, names)
        json_array_append_new(json, json_string(name));
    return json;
}

static json_t *encode_cpus(const struct cpuset *cpus)
{
    char *text = malloc(CPUSET_TEXT_SIZE); /* too large for the stack of a small thread */
    json_t *json = text && *cpuset_format(cpus, text) ? json_string(text) : nullptr;
    free(text);
    return json;
}

static json_t *encode_object(const struct request *request, const void *object, const struct field *fields);

/* null for a field that is not stated. */
static json_t *encode_field(const struct request *request, const void *place, const struct field *field)
{
    char id[JOB_ID_SIZE];
    switch (field->shape) {
    case FLAG:
        return *(const bool *)place ? json_true() : nullptr;
    case NUMBER:
        return *(const int *)place >= field->minimum ? json_integer(*(const int *)place) : nullptr;
    case TEXT:
        return *(const char *)place ? json_string(place) : nullptr;
    case CPUS:
        return encode_cpus(place);
    case VARIABLES:
        return encode_variables(place);
    case DEVICE_NODES:
        return request->lists_device_nodes ? encode_device_nodes(place) : nullptr;
    case LAUNCHER:
        return request->launcher.pid || request->launcher.environment.length ||
                       cpuset_count(&request->launcher.affinity)
                   ? encode_object(request, place, launcher_fields)
                   : nullptr;
    case JOB:
        return request->job ? json_string(job_id_format(request->job, id)) : nullptr;
    case KIND:
        return json_string(kinds[request->kind]);
    }
    return nullptr;
}

static json_t *encode_object(const struct request *request, const void *object, const struct field *fields)
{
    json_t *json = json_object();
    for (; fields->name; fields++)
        json_object_set_new(json, fields->name,
                            encode_field(request, (const char *)object + fields->offset, fields));
    return json;
}

json_t *request_encode(const struct request *request)
{
    return encode_object(request, request, request_fields);
}

size_t request_bytes(const struct request *request)
{
    return request->environment.length + request->device_nodes.length + request->launcher.environment.length;
}

void request_clear(struct request *request)
{
    free(request->environment.text);
    free(request->device_nodes.text);
    free(request->launcher.environment.text);
    *request = EMPTY_REQUEST;
}
