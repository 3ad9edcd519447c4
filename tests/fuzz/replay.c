/* replay DIRECTORY: runs a target on each saved input, in builds without libFuzzer. */
#include <glob.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "common/sys/file.h"
#include "tests/fuzz/fuzz.h"

int main(int argc, char **argv)
{
    char *pattern;
    glob_t inputs;
    assert(argc == 2 && asprintf(&pattern, "%s/*", argv[1]) > 0 && glob(pattern, 0, nullptr, &inputs) == 0);
    for (size_t i = 0; i < inputs.gl_pathc; i++) {
        size_t size;
        char *input = file_load(&size, "%s", inputs.gl_pathv[i]);
        assert(input);
        dprintf(STDERR_FILENO, "%s\n", inputs.gl_pathv[i]);
        LLVMFuzzerTestOneInput((const uint8_t *)input, size);
        free(input);
    }
    globfree(&inputs);
    free(pattern);
}
