/* Device lists and rank variables. Each line of the input is one of:
 *
 *     NAME=value            a variable
 *     +10de 20b0 0302 ID    a PCI function: vendor, model, class and UUID
 *     /nvidia0              a device node that the process may open */
#include <argz.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "common/rules/identity.h"
#include "common/rules/visible.h"
#include "common/sys/text.h"
#include "proto/page.h"
#include "tests/fuzz/fuzz.h"

enum { MAX_FUNCTIONS = MAX_DEVICES + 2 };

struct machine {
    struct pci_function functions[MAX_FUNCTIONS];
    const char *ids[MAX_FUNCTIONS];
    unsigned count;
};

static void add_function(struct machine *machine, char *fields)
{
    struct pci_function *function = &machine->functions[machine->count];
    snprintf(function->address, sizeof function->address, "0000:%02x:00.0", machine->count);
    function->vendor = strtoul(fields, &fields, 16);
    function->model = strtoul(fields, &fields, 16);
    function->class = strtoul(fields, &fields, 16);
    machine->ids[machine->count++] = fields + (*fields == ' ');
}

static struct request read_input(struct machine *machine, char *text)
{
    struct request request = EMPTY_REQUEST;
    for (char *line; (line = strsep(&text, "\n"));) {
        if (*line == '+' && machine->count < MAX_FUNCTIONS) {
            add_function(machine, line + 1);
        } else if (*line == '/') {
            argz_add(&request.device_nodes.text, &request.device_nodes.length, line + 1);
            request.lists_device_nodes = true;
        } else {
            const char *name = strsep(&line, "=");
            variables_set(&request.environment, name, line ? line : "");
        }
    }
    return request;
}

static void check_list(const struct device_list *list, unsigned devices)
{
    assert(list->count <= MAX_DEVICES);
    for (unsigned i = 0; i < list->count; i++)
        assert(list->devices[i] == UNKNOWN_DEVICE || (unsigned)list->devices[i] < devices);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    char *text = fuzz_text(data, size);
    struct machine machine = {};
    struct request input = read_input(&machine, text), *request = &input;

    struct device devices[MAX_DEVICES];
    unsigned count = devices_select(devices, machine.functions, machine.count, nullptr, 0);
    count = count < MAX_DEVICES ? count : MAX_DEVICES;
    for (unsigned i = 0; i < count; i++) {
        const char *prefix = vendors[devices[i].vendor].node_prefix;
        text_copy_inert(devices[i].id, sizeof devices[i].id, machine.ids[i]);
        snprintf(devices[i].node, sizeof devices[i].node, "%s%u", prefix, i);
    }

    struct identity identity;
    identity_read(&identity, request);
    assert(identity.rank >= -1 && identity.pin <= MAX_THREADS);

    struct visibility visibility;
    visible_resolve(&visibility, devices, count, request);
    check_list(&visibility.seen, count);
    check_list(&visibility.given, count);
    int device = visible_device_of(&visibility, identity.rank);
    assert(device == NO_DEVICE || device == UNKNOWN_DEVICE || (unsigned)device < count);

    const char *variable;
    assert(visible_selected(request, &variable) >= -1);
    variable = visible_single_variable(request);
    assert(!variable || visible_reads(variable));

    request_clear(request);
    free(text);
    return 0;
}
