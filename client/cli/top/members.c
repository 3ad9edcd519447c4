/* The list of members. A narrow terminal loses the columns that matter least. */
#include "client/cli/shared/output.h"
#include "client/cli/top/view.h"

enum column {
    LETTER,
    PID,
    USER,
    JOB,
    RANK,
    DEVICE,
    MODE,
    BUDGET,
    LOAN,
    THREADS,
    USE,
    WAIT,
    MAIN,
    LOADERS,
    OTHERS,
    MAIN_WAIT,
    DATA_WAIT,
    FLAG,
    GAUGE,
    RECENT
};
enum { COLUMN_COUNT = RECENT + 1 };

static const struct {
    const char *title;
    int width;
    int needs; /* the narrowest terminal that shows it */
    bool number;
} columns[COLUMN_COUNT] = {
    [LETTER] = {"", 1},
    [PID] = {"PID", 7, 50, true},
    [USER] = {"USER", 8, 76},
    [JOB] = {"JOB", 10},
    [RANK] = {"RANK", 4, 120, true},
    [DEVICE] = {"DEV", 3, 64, true},
    [MODE] = {"MODE", 9, 153},
    [BUDGET] = {"BUDGET", 6, 140, true},
    [LOAN] = {"LOAN", 4, 58, true},
    [THREADS] = {"GRANT", 5, 0, true},
    [USE] = {"USE", 5, 0, true},
    [WAIT] = {"WAIT", 5, 70, true},
    [MAIN] = {"MAIN", 4, 110, true},
    [LOADERS] = {"LOADERS", 7, 110, true},
    [OTHERS] = {"OTHERS", 6, 110, true},
    [MAIN_WAIT] = {"CPU-W", 5, 88, true},
    [DATA_WAIT] = {"DATA-W", 6, 80, true},
    [FLAG] = {"FLAG", 7, 40},
    [GAUGE] = {"USE/GRANT", 10, 132},
    [RECENT] = {"RECENT USE", HISTORY},
};

static void draw_cell(enum column column, attr_t attributes, const char *text)
{
    char aligned[32];
    if (columns[column].number) {
        snprintf(aligned, sizeof aligned, "%*s", columns[column].width, text);
        text = aligned;
    }
    paint_text(attributes, columns[column].width, text);
}

static const char *flag_of(const struct member *member)
{
    static const char *const flags[CONCERN_COUNT] = {"overuse", "starved", "above", "intrude", "adrift"};
    for (enum concern concern = 0; concern < CONCERN_COUNT; concern++)
        if (member_has(member, concern))
            return flags[concern];
    return "";
}

static void draw_recent(const struct trace *trace)
{
    int room = COLS - 1 - getcurx(stdscr);
    for (int age = (trace->samples < room ? trace->samples : room) - 1; age >= 0; age--)
        paint_text(paint_colour(trace), 1, paint_level(trace->use[age]));
}

static void draw_work(enum column column, const struct work *work)
{
    static const enum work_figure figures[COLUMN_COUNT] = {[MAIN] = WORK_MAIN,
                                                           [LOADERS] = WORK_LOADERS,
                                                           [OTHERS] = WORK_OTHERS,
                                                           [MAIN_WAIT] = WORK_MAIN_WAIT,
                                                           [DATA_WAIT] = WORK_DATA_WAIT};
    char text[NUMBER_SIZE] = "-";
    if (work->seconds > 0 && column < MAIN_WAIT)
        snprintf(text, sizeof text, "%.1f", work->figures[figures[column]]);
    else if (work->seconds > 0 && (column == MAIN_WAIT || work->knows_data_wait))
        snprintf(text, sizeof text, "%.0f%%", 100 * work->figures[figures[column]]);
    draw_cell(column, A_NORMAL, text);
}

static void draw_field(enum column column, const struct member *member, const struct trace *trace)
{
    const char *const texts[COLUMN_COUNT] = {
        [USER] = member->job->user, [JOB] = member->job->name, [MODE] = member->mode};
    const int numbers[COLUMN_COUNT] = {
        [PID] = member->pid,       [RANK] = member->rank, [DEVICE] = member->device,
        [BUDGET] = member->budget, [LOAN] = member->loan, [THREADS] = member->threads,
    };
    attr_t plain = member->reserved ? A_DIM : A_NORMAL;
    char text[NUMBER_SIZE];
    switch (column) {
    case LETTER:
        draw_cell(column, paint_colour(trace) | A_BOLD, (char[]){paint_letter(trace, false), '\0'});
        break;
    case USE:
    case WAIT:
        snprintf(text, sizeof text, "%.1f", column == USE ? member->use : member->wait);
        draw_cell(column, plain, text);
        break;
    case MAIN:
    case LOADERS:
    case OTHERS:
    case MAIN_WAIT:
    case DATA_WAIT:
        draw_work(column, &member->work);
        break;
    case FLAG:
        draw_cell(column, paint_alarm(), flag_of(member));
        break;
    case GAUGE:
        for (int i = 0; i < columns[GAUGE].width; i++)
            paint_text(paint_colour(trace), 1,
                       paint_gauge(trace->use[0] * (double)columns[GAUGE].width > i + 0.5));
        break;
    case RECENT:
        draw_recent(trace);
        break;
    default:
        draw_cell(column, plain, texts[column] ? texts[column] : text_optional(text, numbers[column]));
    }
}

int draw_members(struct view *view, int top, int rows)
{
    int count = view->ledger.member_count, shown = count < rows - 1 ? count : rows - 1;
    if (rows < 1)
        return 0;
    view->first_row = view->first_row > count - shown ? count - shown : view->first_row;
    view->first_row = view->first_row < 0 ? 0 : view->first_row;
    for (int row = 0; row <= shown; row++) {
        int index = view->first_row + row - 1;
        move(top + row, 0);
        for (enum column column = 0; column < (int)COLUMN_COUNT; column++) {
            if (COLS < columns[column].needs)
                continue;
            if (row)
                draw_field(column, &view->ledger.members[index], &view->traces[index]);
            else
                draw_cell(column, A_REVERSE, columns[column].title);
            paint_text(row ? A_NORMAL : A_REVERSE, 1, "");
        }
    }
    return shown + 1;
}
