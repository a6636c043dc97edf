/* Finds the added tokens that divide a text into stretches, and the stretches that NFC might change. */

/* Unicode's White_Space, to which Python adds four controls. */
static int is_whitespace(uint32_t code) { return Py_UNICODE_ISSPACE(code) && (code < 0x1C || code > 0x1F); }

static Text after_whitespace(Text at, Text end) {
    for (Text next = at; next < end && is_whitespace(next_char(&next));) at = next;
    return at;
}

static Text before_whitespace(Text start, Text at) {
    while (at > start && after_whitespace(previous_char(at), at) == at) at = previous_char(at);
    return at;
}

/* Text, and the id of the added token after it or NONE. */
typedef struct { Text start, end; int32_t token; } Stretch;

/* The stretch at `*at`, which is moved past its token. The last one of a text has no token. */
static Stretch next_stretch(const Tables *tables, int root, int parse_special, Text *at, Text end) {
    Text first = *at;
    for (Text next = first; tables->starts[root] && next < end;) {
        if (tables->starts[root] == 1) next = memchr(next, tables->a_start[root], end - next);
        else while (next < end && !tables->starts_token[root][*next]) next++;
        if (!next || next == end) break;
        Text start = next;
        const Row *token = next_token(tables, root, &next, end);
        if (!token || (token->extra & SPECIAL && !parse_special)) continue;
        *at = token->extra & RSTRIP ? after_whitespace(next, end) : next;
        return (Stretch){first, token->extra & LSTRIP ? before_whitespace(first, start) : start, token->id};
    }
    return (Stretch){first, *at = end, NONE};
}

/* Python takes quadratic time to order a run of marks, so a longer one is left to `tokenizers`. */
#define MOST_MARKS 64

/* Unicode's quick check: 0 if the text is surely in NFC, and otherwise MAY_CHANGE or DISPUTED. */
static int nfc_check(const Tables *tables, Text at, Text end) {
    int worst = 0, before = 0, marks = 0;
    while (at < end) {
        uint64_t word;
        if (end - at >= 8 && (memcpy(&word, at, 8), !(word & 0x8080808080808080))) {
            at += 8, before = marks = 0;
            continue;
        }
        int order = tables->order[next_char(&at)];
        marks = order ? marks + 1 : 0;
        if (order == DISPUTED || marks > MOST_MARKS) return DISPUTED;
        if (order == MAY_CHANGE || (order && order < before)) worst = MAY_CHANGE;
        before = order;
    }
    return worst;
}
