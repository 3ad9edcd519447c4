/* Launchers' command lines. Each line of the input is an argument. */
#include <stdlib.h>
#include <string.h>

#include "common/rules/launchers.h"
#include "proto/request.h"
#include "tests/fuzz/fuzz.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    char *text = fuzz_text(data, size), *rest = text;
    size_t count = 1;
    for (const char *at = text; *at; at++)
        count += *at == '\n';
    /* Exactly as long as needed, so that ASan sees a step past the terminator. */
    char **argv = calloc(count + 1, sizeof *argv);
    assert(argv);
    for (size_t i = 0; i < count; i++)
        argv[i] = strsep(&rest, "\n");

    struct launch launch = launch_read(argv);
    assert(launch.ranks <= MAX_RANKS && (launch.launcher || !launch.ranks));
    free(argv);
    free(text);
    return 0;
}
