/* The map of cores. Each NUMA node is a panel, and small panels share a line. A core is its holder's letter,
 * under a bar for its load where there is room. */
#include <stdlib.h>

#include "client/cli/shared/output.h"
#include "client/cli/top/view.h"
#include "common/sys/cpuset.h"

enum { NOBODY = -1, SEVERAL = -2, LABEL_WIDTH = 4, PANEL_GAP = 2 };

struct core {
    int numa, holder; /* an index into the members, NOBODY or SEVERAL */
    double busy;
    bool lent;
};

struct layout {
    int cell_width, cell_height;
    int cells, panels; /* in a panel's line, and panels side by side */
    int lines;         /* in a panel */
    int rows;
};

static void claim(struct core *cores, const int *core_of, const char *list, int holder, bool lent)
{
    struct cpuset cpus;
    if (!*list || cpuset_parse(&cpus, list) < 0)
        return;
    CPUSET_FOREACH(cpu, &cpus) {
        if (!core_of[cpu])
            continue;
        struct core *core = &cores[core_of[cpu] - 1];
        core->holder = lent || core->holder == NOBODY || core->holder == holder ? holder : SEVERAL;
        core->lent = lent;
    }
}

/* The caller frees them. */
static struct core *read_cores(const struct ledger *ledger)
{
    struct core *cores = allocate(json_array_size(ledger->cores), sizeof *cores);
    int core_of[MAX_CPUS] = {}; /* counted from 1 */
    size_t i;
    json_t *json;
    json_array_foreach(ledger->cores, i, json) {
        cores[i] = (struct core){field_number(json, "numa"), NOBODY, field_number(json, "busy")};
        struct cpuset cpus;
        if (cpuset_parse(&cpus, field_text(json, "cpus")) == 0)
            CPUSET_FOREACH(cpu, &cpus)
                core_of[cpu] = i + 1;
    }
    for (i = 0; i < ledger->member_count; i++)
        claim(cores, core_of, ledger->members[i].home, i, false);
    for (i = 0; i < ledger->member_count; i++)
        claim(cores, core_of, ledger->members[i].lent, i, true);
    return cores;
}

/* The cores of one NUMA node, from `first` on. */
static int panel_length(const struct core *cores, int first, int count)
{
    int end = first;
    while (end < count && cores[end].numa == cores[first].numa)
        end++;
    return end - first;
}

/* The groups of `size` that `count` things need. A terminal with room for none still gets groups of one. */
static int groups(int count, int size)
{
    size = size > 1 ? size : 1;
    int needed = (count + size - 1) / size;
    return needed > 1 ? needed : 1;
}

static struct layout lay_out(int cell_width, int cell_height, int panels, int longest)
{
    int room = (COLS - 1 - LABEL_WIDTH) / cell_width;
    struct layout layout = {cell_width, cell_height, .lines = groups(longest, room)};
    layout.cells = groups(longest, layout.lines);
    int beside = (COLS - 1 + PANEL_GAP) / (LABEL_WIDTH + layout.cells * cell_width + PANEL_GAP);
    int bands = groups(panels, beside);
    layout.panels = groups(panels, bands);
    layout.rows = bands * layout.lines * cell_height;
    return layout;
}

/* The roomiest layout that fits, or else the tightest. */
static struct layout choose_layout(const struct core *cores, int count, int rows)
{
    static const int sizes[][2] = {{3, 2}, {2, 2}, {1, 2}};
    int panels = 0, longest = 0;
    for (int first = 0, length; first < count; first += length, panels++) {
        length = panel_length(cores, first, count);
        longest = length > longest ? length : longest;
    }
    for (size_t i = 0; i < sizeof sizes / sizeof *sizes; i++) {
        struct layout layout = lay_out(sizes[i][0], sizes[i][1], panels, longest);
        if (layout.rows <= rows)
            return layout;
    }
    return lay_out(1, 1, panels, longest);
}

static void draw_core(const struct view *view, const struct core *core, const struct layout *layout, int y,
                      int x)
{
    const struct trace *trace = core->holder >= 0 ? &view->traces[core->holder] : nullptr;
    attr_t colour = trace ? paint_colour(trace) : A_NORMAL;
    char letter[2] = {trace ? paint_letter(trace, core->lent) : core->holder == SEVERAL ? '*' : '.'};
    for (int i = 0; i == 0 || i < layout->cell_width - 1; i++) {
        if (layout->cell_height > 1 && move(y, x + i) == OK)
            paint_text(colour, 1, paint_level(core->busy));
        if (move(y + layout->cell_height - 1, x + i) == OK)
            paint_text(colour | (core->lent ? A_REVERSE : A_NORMAL), 1, i ? " " : letter);
    }
}

int draw_map(const struct view *view, int top, int rows)
{
    int count = json_array_size(view->ledger.cores);
    if (!count || rows < 1)
        return 0;
    struct core *cores = read_cores(&view->ledger);
    struct layout layout = choose_layout(cores, count, rows);
    int end = top + (layout.rows > rows ? rows - 1 : rows), hidden = 0;
    for (int first = 0, panel = 0, length; first < count; first += length, panel++) {
        length = panel_length(cores, first, count);
        int y = top + panel / layout.panels * layout.lines * layout.cell_height;
        int x = panel % layout.panels * (LABEL_WIDTH + layout.cells * layout.cell_width + PANEL_GAP);
        char label[NUMBER_SIZE + 1] = "N";
        text_optional(label + 1, cores[first].numa);
        if (y < end && move(y + layout.cell_height - 1, x) == OK)
            paint_text(A_BOLD, LABEL_WIDTH, label);
        for (int i = 0; i < length; i++) {
            int row = y + i / layout.cells * layout.cell_height;
            if (row < end)
                draw_core(view, &cores[first + i], &layout, row,
                          x + LABEL_WIDTH + i % layout.cells * layout.cell_width);
            else
                hidden++;
        }
    }
    if (hidden && move(end, 0) == OK) {
        char text[64];
        snprintf(text, sizeof text, "(%d core%s not shown)", hidden, plural(hidden));
        paint_text(A_NORMAL, COLS, text);
    }
    free(cores);
    return layout.rows < rows ? layout.rows : rows;
}
