/* Merges the symbols of one piece. */

/* Among fewer symbols, looking at all is quicker than keeping a heap. */
#define FEWEST_IN_HEAP 32
#define NO_MERGE ((uint64_t)NO_RANK << 32)

typedef struct { int32_t id, previous, next; } Symbol;

typedef struct {
    const Tables *tables;
    int32_t *out;
    Symbol *symbols;
    /* A turn is the rank of a symbol's merge with the next, and then its place. The heap has past ones too. */
    uint64_t *turns, *heap;
    size_t room, waiting;
    int out_of_memory;
} Work;

static int make_room(Work *work, size_t symbols) {
    if (symbols <= work->room) return 1;
    PyMem_RawFree(work->turns);
    /* A merge takes one turn off the heap and puts at most two on. */
    work->turns = PyMem_RawMalloc(symbols * (3 * sizeof(uint64_t) + sizeof(Symbol)));
    work->room = work->turns ? symbols : 0;
    if (!work->turns) return work->out_of_memory = 1, 0;
    work->heap = work->turns + symbols, work->symbols = (Symbol *)(work->turns + 3 * symbols);
    return 1;
}

static inline void offer(Work *work, int32_t place, int has_heap) {
    Symbol *symbol = work->symbols + place;
    work->turns[place] = NO_MERGE;
    if (symbol->next == NONE) return;
    uint64_t rank = rank_of(&work->tables->merges, symbol->id, work->symbols[symbol->next].id);
    uint64_t turn = work->turns[place] = rank << 32 | place, *heap = work->heap;
    __builtin_prefetch(work->tables->merges.merged_ids + (rank == NO_RANK ? 0 : rank));
    if (!has_heap || turn >= NO_MERGE) return;
    size_t at = work->waiting++;
    for (; at && heap[(at - 1) / 2] > turn; at = (at - 1) / 2) heap[at] = heap[(at - 1) / 2];
    heap[at] = turn;
}

static inline uint64_t take_least(Work *work) {
    uint64_t *heap = work->heap, least = heap[0], turn = heap[--work->waiting];
    size_t at = 0;
    for (size_t child; (child = 2 * at + 1) < work->waiting; at = child) {
        child += heap[child + 1] < heap[child]; /* Just past the end there is still `turn`, which stops the loop. */
        if (turn <= heap[child]) break;
        heap[at] = heap[child];
    }
    heap[at] = turn;
    return least;
}

static inline uint64_t next_turn(Work *work, int32_t count, int has_heap) {
    uint64_t turn = NO_MERGE;
    if (!has_heap) {
        for (int32_t place = 0; place < count; place++) turn = Py_MIN(turn, work->turns[place]);
        return turn;
    }
    while (work->waiting) {
        if (turn = take_least(work), work->turns[(uint32_t)turn] == turn) return turn;
    }
    return NO_MERGE;
}

/* A byte that has no token is left out, as in `tokenizers`. */
static inline int32_t first_symbols(const Tables *tables, Symbol *symbols, Text at, Text end, int has_lead) {
    int32_t count = 0;
    if (tables->form.cut != CUT_UNJOINED) {
        while (at < end) count += (symbols[count].id = tables->byte_ids[*at++]) != NONE;
        return count;
    }
    if (has_lead) symbols[count++].id = tables->ascii_ids[' '];
    while (at < end) {
        Text start = at;
        uint32_t code = next_symbol(&at);
        int32_t id = code < 128 ? tables->ascii_ids[code] : find(&tables->chars, code, 0)->id;
        if (id != NONE) symbols[count++].id = id;
        else while (start < at) symbols[count++].id = tables->byte_ids[*start++];
    }
    return count;
}

/* As in `tokenizers`: of all neighbours that can merge, those of the lowest rank do, and of those the leftmost. */
static void put_merged(Work *work, Text start, Text end, int has_lead) {
    const Tables *tables = work->tables;
    Text after = start;
    const Row *whole = tables->starts[UNMERGED_TOKENS] ? next_token(tables, UNMERGED_TOKENS, &after, end) : NULL;
    if (whole && after == end) {
        *work->out++ = whole->id;
        return;
    }
    if (!make_room(work, end - start + 1)) return;
    Symbol *symbols = work->symbols;
    int32_t count = first_symbols(tables, symbols, start, end, has_lead);
    int has_heap = count >= FEWEST_IN_HEAP;
    for (int32_t place = 0; place < count; place++) {
        symbols[place].previous = place - 1, symbols[place].next = place + 1 < count ? place + 1 : NONE;
        offer(work, place, has_heap);
    }
    for (uint64_t turn; (turn = next_turn(work, count, has_heap)) < NO_MERGE;) {
        int32_t place = (uint32_t)turn;
        Symbol *left = symbols + place;
        work->turns[left->next] = NO_MERGE;
        left->id = tables->merges.merged_ids[turn >> 32], left->next = symbols[left->next].next;
        if (left->next != NONE) symbols[left->next].previous = place;
        offer(work, place, has_heap);
        if (left->previous != NONE) offer(work, left->previous, has_heap);
    }
    for (int32_t place = 0; count && place != NONE; place = symbols[place].next) *work->out++ = symbols[place].id;
}
