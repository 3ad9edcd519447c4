/* A native OpenMP job that knows nothing of allot. A step is one short parallel sweep of a heat equation, so
 * the job is quick to show threads that wait for a CPU. It takes orders as tests/support/rounds.py describes.
 */
#include <stdio.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <sys/un.h>

enum { SIDE = 400 };
static float grids[2][SIDE][SIDE];

static void sweep(float (*to)[SIDE], float (*from)[SIDE])
{
#pragma omp parallel for
    for (int y = 1; y < SIDE - 1; y++)
        for (int x = 1; x < SIDE - 1; x++)
            to[y][x] = 1 + (from[y - 1][x] + from[y + 1][x] + from[y][x - 1] + from[y][x + 1]) / 4;
}

int main(void)
{
    const char *path = getenv("BENCH_SOCKET");
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    snprintf(address.sun_path, sizeof address.sun_path, "%s", path ? path : "");
    int connection = socket(AF_UNIX, SOCK_STREAM, 0);
    if (connect(connection, (struct sockaddr *)&address, sizeof address) < 0) {
        perror("openmp: BENCH_SOCKET");
        return 1;
    }
    FILE *orders = fdopen(connection, "r");
    for (char line[64]; orders && fgets(line, sizeof line, orders);) {
        long steps = strtol(line, nullptr, 10);
        for (long step = 0; step < steps; step++)
            sweep(grids[step % 2], grids[1 - step % 2]);
        dprintf(connection, "{\"steps\": %ld}\n", steps);
    }
    return orders ? fclose(orders) : 1;
}
