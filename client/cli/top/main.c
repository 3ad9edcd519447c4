/* allot top: a live map of the cores and their holders. Each refresh is a call on a new connection, so a
 * daemon that restarts needs no handling. */
#include <locale.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "client/cli/shared/cli.h"
#include "client/cli/shared/output.h"
#include "client/cli/top/view.h"
#include "common/sys/clock.h"

/* Last, since it makes macros of common words such as "columns". */
#include <term.h>

static const char usage[] = "Usage: allot top [--interval SECONDS]\n"
                            "Shows the cores, their holders and each member's use, live.\n\n"
                            "  --interval SECONDS  time between refreshes (default 1)\n\n"
                            "Keys: arrows, Page Up, Page Down, Home and End scroll; q quits.\n";

enum { HEADER_ROWS = 2, ROOMY_LINES = 16, PATIENCE_MS = 500 };

static void draw_line(int row, attr_t attributes, const char *text)
{
    if (move(row, 0) == OK)
        paint_text(attributes, COLS, text);
}

static void draw_header(const struct view *view)
{
    const struct ledger *ledger = &view->ledger;
    double use = 0;
    int lent = 0, processors = field_number(ledger->node, "processors");
    for (size_t i = 0; i < ledger->member_count; i++) {
        use += ledger->members[i].use;
        lent += ledger->members[i].loan;
    }
    int devices = field_number(ledger->node, "devices");
    char text[512];
    snprintf(text, sizeof text, "%d CPU%s, %d device%s%s  %s", processors, plural(processors), devices,
             plural(devices), json_is_true(json_object_get(ledger->node, "simulated")) ? " (simulated)" : "",
             field_text(ledger->reply, "ledger"));
    draw_line(0, A_BOLD, text);
    snprintf(text, sizeof text,
             "%zu job%s, %zu member%s, %d thread%s lent; CPUs in use: %.1f, and %.1f outside allot",
             ledger->job_count, plural(ledger->job_count), ledger->member_count, plural(ledger->member_count),
             lent, plural(lent), use, field_number(ledger->node, "outside_load"));
    draw_line(1, A_NORMAL, text);
}

static void draw(struct view *view)
{
    char text[512];
    erase();
    if (view->error) {
        /* Old figures would pass for live ones, so none are shown. */
        draw_line(0, paint_alarm(), "No daemon answers. Still trying; q quits.");
        snprintf(text, sizeof text, "%s: %s", view->socket, strerror(-view->error));
        draw_line(1, A_NORMAL, text);
        refresh();
        return;
    }

    draw_header(view);
    int gap = LINES >= ROOMY_LINES, top = HEADER_ROWS + gap, bottom = LINES - 1;
    /* The map gets half of the rows, and any that the members leave. */
    int count = view->ledger.member_count, rows = bottom - top - gap, spare = rows - 1 - count;
    top += draw_map(view, top, spare > rows / 2 ? spare : rows / 2) + gap;
    int shown = draw_members(view, top, bottom - top) - 1;
    int length = snprintf(text, sizeof text, "q quit  ");
    if (shown > 0 && shown < count)
        length += snprintf(text + length, sizeof text - length, "%d-%d of %d, arrows scroll  ",
                           view->first_row + 1, view->first_row + shown, count);
    snprintf(text + length, sizeof text - length, "cores: a home  A on loan  * shared  . free");
    if (bottom >= HEADER_ROWS)
        draw_line(bottom, A_DIM, text);
    refresh();
}

/* Returns false to quit. */
static bool read_keys(struct view *view)
{
    for (int key; (key = getch()) != ERR;) {
        int page = LINES / 3 + 1, all = view->ledger.member_count;
        if (key == 'q' || key == 'Q')
            return false;
        if (key == KEY_UP || key == KEY_PPAGE || key == KEY_HOME)
            view->first_row -= key == KEY_UP ? 1 : key == KEY_PPAGE ? page : all;
        if (key == KEY_DOWN || key == KEY_NPAGE || key == KEY_END)
            view->first_row += key == KEY_DOWN ? 1 : key == KEY_NPAGE ? page : all;
    }
    return true;
}

static void run(struct view *view, uint64_t interval)
{
    struct pollfd keyboard = {.fd = STDIN_FILENO, .events = POLLIN};
    uint64_t due = clock_now() + interval;
    /* A terminal that has gone would otherwise make this loop spin. */
    while (!(keyboard.revents & ~POLLIN) && read_keys(view)) {
        if (clock_now() >= due) {
            json_t *reply;
            view->error = ledger_ask(&reply, true, PATIENCE_MS * MILLISECOND, view->socket);
            if (!view->error)
                view_update(view, reply);
            due = clock_now() + interval;
        }
        draw(view);
        uint64_t now = clock_now();
        /* A resize interrupts the wait, and getch() then adopts the new size. */
        poll(&keyboard, 1, due > now ? (due - now) / MILLISECOND + 1 : 0);
    }
}

static void require_terminal(void)
{
    if (!isatty(STDIN_FILENO) || !isatty(STDOUT_FILENO))
        cli_fail(EXIT_USAGE, "top needs a terminal; in a script, use 'allot status' or 'allot watch'");
    if (setupterm(nullptr, STDOUT_FILENO, &(int){}) != OK || !tigetstr("cup"))
        cli_fail(EXIT_USAGE, "top cannot draw on this kind of terminal; set TERM, as in TERM=xterm-256color");
    del_curterm(cur_term);
}

int main(int argc, char **argv)
{
    static const struct option options[] = {{"interval", required_argument, nullptr, 'i'}, {0}};
    long interval = 1;
    while (cli_option(argc, argv, options, usage) != -1)
        interval = cli_number("--interval", optarg, 1, 3600);
    refuse_operands(argc, argv);
    require_terminal();

    struct view view = {};
    view_update(&view, cli_call("Status", json_pack("{sb}", "cores", true)));
    output_begin();
    setlocale(LC_CTYPE, "C");
    setlocale(LC_CTYPE, ""); /* curses must write what the terminal reads */
    initscr();
    cbreak();
    noecho();
    curs_set(0);
    keypad(stdscr, true);
    nodelay(stdscr, true);
    paint_begin(output_has_colour());
    run(&view, interval * SECOND);
    endwin();
    view_clear(&view);
    return EXIT_OK;
}
