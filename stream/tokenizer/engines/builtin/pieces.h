/* Where the piece at `at` ends. No merge crosses from one piece to the next. forms.py has the regexes. */

#define LETTER (UPPER | LOWER | CASELESS)
#define SPACE (BLANK | NEWLINE)

/* 0 at the end. */
static inline int kind_at(const Tables *tables, Text at, Text end) {
    return at < end ? tables->kinds[next_char(&at)] : 0;
}

static inline Text after_char(Text at) { return next_char(&at), at; }

static inline Text after_run(const Tables *tables, int kinds, Text at, Text end) {
    for (Text next = at; next < end && tables->kinds[next_char(&next)] & kinds;) at = next;
    return at;
}

/* As `after_run`, for `kinds` that have a to z. Eight of those at a time save a branch that cannot be predicted. */
static inline Text after_letters(const Tables *tables, int kinds, Text at, Text end) {
#if PY_LITTLE_ENDIAN
    const uint64_t ones = 0x0101010101010101;
    for (uint64_t word; end - at >= 8; at += 8) {
        memcpy(&word, at, 8);
        uint64_t low = (kinds & UPPER ? word | 0x20 * ones : word) & 0x7F * ones;
        uint64_t others = (word | ~(low + (0x80 - 'a') * ones) | (low + (0x7F - 'z') * ones)) & 0x80 * ones;
        if (!others) continue;
        at += __builtin_ctzll(others) / 8;
        if (*at < 0x80) return at;
        break;
    }
#endif
    return after_run(tables, kinds, at, end);
}

/* 's|'t|'re|'ve|'m|'ll|'d, or `at` itself. Where case is ignored, a long s is an s. */
static inline Text after_contraction(Text at, Text end, int ignores_case) {
    if (end - at < 2 || *at != '\'') return at;
    int fold = ignores_case ? 0x20 : 0, first = at[1] | fold, second = end - at > 2 ? at[2] | fold : 0;
    if (first == 's' || first == 't' || first == 'm' || first == 'd') return at + 2;
    if (((first == 'r' || first == 'v') && second == 'e') || (first == 'l' && second == 'l')) return at + 3;
    return ignores_case && at[1] == 0xC5 && at[2] == 0xBF ? at + 3 : at;
}

static inline Text after_digits(const Tables *tables, Text at, Text end) {
    for (int left = tables->form.most_digits; left-- && kind_at(tables, at, end) == NUMBER;) at = after_char(at);
    return at;
}

/* \s+(?!\S)|\s+ in a run of spaces that something follows. */
static inline Text before_last_space(Text at, Text after) {
    Text last = previous_char(after);
    return last > at ? last : after;
}

/* With `most_digits`, a step before the regex has made each digit a text of its own. */
static inline Text gpt2_piece(const Tables *tables, Text at, Text end) {
    Text after = after_contraction(at, end, 0), body = at + (*at == ' ');
    if (after > at) return after;
    int kind = kind_at(tables, body, end), are_digits_apart = tables->form.most_digits;
    if (kind & LETTER) return after_letters(tables, LETTER, body, end);
    if (kind & (OTHER | MARK)) return after_run(tables, OTHER | MARK, body, end);
    if (kind == NUMBER && !are_digits_apart) return after_run(tables, NUMBER, body, end);
    if (kind == NUMBER && body == at) return after_char(at);
    after = after_run(tables, SPACE, body, end);
    if (after == end || (are_digits_apart && kind_at(tables, after, end) == NUMBER)) return after;
    return before_last_space(at, after);
}

/* What cl100k and o200k have after their words. Newlines, and `trailer`, go with the symbols before them. */
static inline Text other_piece(const Tables *tables, int kind, int symbols, uint8_t trailer, Text at, Text end) {
    if (kind == NUMBER) return after_digits(tables, at, end);
    Text body = at + (*at == ' '), after = after_run(tables, symbols, body, end);
    if (after > body) {
        while (after < end && (*after == '\n' || *after == '\r' || *after == trailer)) after++;
        return after;
    }
    after = after_run(tables, SPACE, body, end);
    for (Text line = after; line > at; line--) {
        if (line[-1] == '\n' || line[-1] == '\r') return line;
    }
    return after == end ? end : before_last_space(at, after);
}

static inline Text cl100k_piece(const Tables *tables, Text at, Text end) {
    Text after = after_contraction(at, end, 1), next = at;
    if (after > at) return after;
    int kind = tables->kinds[next_char(&next)], marks = tables->form.marks_are_letters ? MARK : 0;
    /* The first character is a letter or may lead some, so only the second decides. */
    if (!(kind & (NEWLINE | NUMBER)) && (kind | kind_at(tables, next, end)) & (LETTER | marks))
        return after_letters(tables, LETTER | marks, next, end);
    return other_piece(tables, kind, OTHER | (MARK ^ marks), '\n', at, end);
}

/* Capitals and then small letters. A mark or a letter without case counts as either. */
static inline Text after_cased_word(const Tables *tables, Text at, Text end) {
    Text after = after_run(tables, UPPER | CASELESS | MARK, at, end);
    if (kind_at(tables, after, end) == LOWER) return after_letters(tables, LOWER | CASELESS | MARK, after, end);
    /* The regex prefers a word that ends in a small letter, and gives back capitals to find one. */
    for (Text back = after; back > at; back = previous_char(back)) {
        if (kind_at(tables, previous_char(back), end) != UPPER) return back;
    }
    return after;
}

static inline Text o200k_piece(const Tables *tables, Text at, Text end) {
    Text next = at;
    int kind = tables->kinds[next_char(&next)];
    if (kind & (NEWLINE | NUMBER) || !((kind | kind_at(tables, next, end)) & (LETTER | MARK)))
        return other_piece(tables, kind, OTHER | MARK, '/', at, end);
    Text after = after_cased_word(tables, kind & (LETTER | MARK) ? at : next, end);
    return tables->form.has_contractions ? after_contraction(after, end, 1) : after;
}

/* Up to the first two characters that no merge joins: see tables.py. */
static inline Text joined_piece(const Tables *tables, Text at, Text end) {
    for (uint32_t before = next_symbol(&at), after; at < end; before = after) {
        Text cut = at;
        if (!may_join(tables, before, after = next_symbol(&at))) return cut;
    }
    return end;
}

static inline Text after_piece(const Tables *tables, Text at, Text end) {
    switch (tables->form.cut) {
    case CUT_UNJOINED: return joined_piece(tables, at, end);
    case CUT_GPT2: return gpt2_piece(tables, at, end);
    case CUT_CL100K: return cl100k_piece(tables, at, end);
    case CUT_O200K: return o200k_piece(tables, at, end);
    default: return end;
    }
}
