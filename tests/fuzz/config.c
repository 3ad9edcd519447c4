/* The configuration file. */
#include <stdlib.h>

#include "daemon/config.h"
#include "tests/fuzz/fuzz.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    char *text = fuzz_text(data, size), error[ERROR_SIZE] = "";
    struct config config = {};
    if (config_parse(&config, text, size, "file", error))
        assert(config.divisor >= 1 && config.devices >= -1 && config.devices <= MAX_DEVICES &&
               config.further_count <= MAX_FURTHER_IDS);
    else
        assert(strncmp(error, "file:", strlen("file:")) == 0 && config.divisor == 0);
    free(text);
    return 0;
}
