/* usage: spin PROCESSES SECONDS
 * Keeps that many one-thread processes busy, and prints how many rounds of work the first did a second. */
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

static double seconds(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + (double)now.tv_nsec * 1e-9;
}

int main(int argc, char **argv)
{
    if (argc != 3)
        return 2;
    long others = strtol(argv[1], nullptr, 10) - 1, rounds = 0;
    double length = strtod(argv[2], nullptr), start = seconds();
    while (others > 0 && fork() != 0)
        others--;
    for (volatile unsigned state = 1; seconds() - start < length; rounds++)
        for (int i = 0; i < 10000; i++)
            state = state * 1664525 + 1013904223;
    if (!others)
        printf("%f\n", (double)rounds / length);
    while (wait(nullptr) > 0)
        ;
    return 0;
}
