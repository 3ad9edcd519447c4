#include <langinfo.h>
#include <string.h>

#include "client/cli/shared/output.h"
#include "client/cli/top/view.h"

enum { ALARM_PAIR = 1, FIRST_HOLDER_PAIR, LEVELS = 8 };

static int holder_colours;
static bool unicode;

void paint_begin(bool colour)
{
    /* Mid-tones that show on light and dark backgrounds, with unlike hues side by side. Red is for alarms. */
    static const short rich[] = {39, 214, 71, 170, 44, 185, 105, 209, 36, 211, 110, 143};
    static const short basic[] = {COLOR_CYAN, COLOR_YELLOW, COLOR_GREEN, COLOR_MAGENTA, COLOR_BLUE};
    unicode = strcmp(nl_langinfo(CODESET), "UTF-8") == 0;
    if (!colour || !has_colors())
        return;
    start_color();
    use_default_colors();
    init_pair(ALARM_PAIR, COLOR_RED, -1);
    holder_colours = COLORS >= 256 ? sizeof rich / sizeof *rich : sizeof basic / sizeof *basic;
    for (int i = 0; i < holder_colours; i++)
        init_pair(FIRST_HOLDER_PAIR + i, (COLORS >= 256 ? rich : basic)[i], -1);
}

attr_t paint_colour(const struct trace *trace)
{
    return holder_colours ? COLOR_PAIR(FIRST_HOLDER_PAIR + trace->slot % holder_colours) : A_NORMAL;
}

attr_t paint_alarm(void)
{
    return A_BOLD | (holder_colours ? COLOR_PAIR(ALARM_PAIR) : A_NORMAL);
}

char paint_letter(const struct trace *trace, bool lent)
{
    return (lent ? 'A' : 'a') + trace->slot % 26;
}

const char *paint_level(double part)
{
    static const char *const blocks[LEVELS] = {"_", "▁", "▂", "▃", "▄", "▅", "▆", "▇"};
    static const char *const ascii[LEVELS] = {"_", ".", ".", ":", ":", "=", "=", "#"};
    int level = part >= 1 ? LEVELS - 1 : part > 0 ? (int)(part * LEVELS) : 0;
    return (unicode ? blocks : ascii)[level];
}

const char *paint_gauge(bool used)
{
    return unicode ? (used ? "■" : "·") : (used ? "#" : ".");
}

void paint_text(attr_t attributes, int columns, const char *text)
{
    /* The last column stays empty: writing there would move the cursor to the next row. */
    int room = COLS - 1 - getcurx(stdscr);
    columns = columns < room ? columns : room;
    if (columns <= 0)
        return;
    char cell[2048];
    attrset(attributes);
    addstr(text_cell(cell, sizeof cell, text, columns));
    attrset(A_NORMAL);
}
