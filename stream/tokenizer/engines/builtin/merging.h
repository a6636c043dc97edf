/* Turns pieces into ids. A piece is merged only if the cache, which all threads share, does not have it. */

#define CACHE_BITS 19
#define KEY_BYTES 32
#define CACHED_IDS 7
/* So many pieces are found before any is looked up, to give their slots time to come from memory. */
#define PIECES_AHEAD 64
/* Among fewer symbols, looking at all is quicker than keeping a heap. */
#define FEWEST_IN_HEAP 32
#define NO_MERGE ((uint64_t)NO_RANK << 32)

/* A `stamp` is the count of ids, whether the slot is being written, and in the higher bits how often it has been. */
enum { COUNT = 7, BUSY = 8 };
/* The key is the piece's bytes, then zeros, and last its size and whether a space leads it. */
struct Slot { uint64_t key[KEY_BYTES / 8]; int32_t ids[CACHED_IDS]; _Atomic uint32_t stamp; };
typedef struct { uint64_t key[KEY_BYTES / 8]; Slot *slot; Text start; } Piece;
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

/* Its first half is ones, so a window into it masks the start of a key. */
static const uint64_t key_mask[2 * KEY_BYTES / 8] = {UINT64_MAX, UINT64_MAX, UINT64_MAX, UINT64_MAX};

/* Bytes can be read up to `limit`. A piece that is too long for a key gets no slot. */
static inline void look_ahead(const Tables *tables, Piece *piece, Text start, Text end, Text limit, int has_lead) {
    static const uint64_t factors[] = {0x9E3779B97F4A7C15, 0xC2B2AE3D27D4EB4F, 0xD6E8FEB86659FD93, 0xA0761D6478BD642F};
    size_t size = end - start;
    piece->start = start, piece->slot = NULL;
    if (size >= KEY_BYTES) return;
    /* Copies of a fixed size have no branch on the length, which a processor cannot predict. */
    uint8_t padded[KEY_BYTES];
    if (limit - start < KEY_BYTES) start = memcpy(memset(padded, 0, KEY_BYTES), start, size);
    uint64_t hash = 0;
    for (int word = 0; word < 4; word++) {
        uint64_t key, mask;
        memcpy(&key, start + 8 * word, 8), memcpy(&mask, (Text)key_mask + KEY_BYTES - size + 8 * word, 8);
        key = (key & mask) | (word < 3 ? 0 : (uint64_t)(2 * size + has_lead) << (PY_LITTLE_ENDIAN ? 56 : 0));
        hash += (piece->key[word] = key) * factors[word];
    }
    __builtin_prefetch(piece->slot = tables->cache + ((hash ^ hash >> 32) * factors[0] >> (64 - CACHE_BITS)));
}

/* A reader takes a slot only if its stamp is the same before and after, and a writer gives up if another is there. */
static inline void put_piece(Work *work, const Piece *piece, Text end, int has_lead) {
    Slot *slot = piece->slot;
    int32_t *first = work->out;
    uint32_t stamp = slot ? atomic_load_explicit(&slot->stamp, memory_order_acquire) : BUSY;
    if (!(stamp & BUSY)) {
        uint64_t differs = 0;
        for (int word = 0; word < 4; word++) differs |= piece->key[word] ^ slot->key[word];
        memcpy(first, slot->ids, sizeof slot->ids);
        atomic_thread_fence(memory_order_acquire);
        if (!(differs | (stamp ^ atomic_load_explicit(&slot->stamp, memory_order_relaxed)))) {
            work->out += stamp & COUNT;
            return;
        }
    }
    put_merged(work, piece->start, end, has_lead);
    if (stamp & BUSY || work->out - first > CACHED_IDS || work->out_of_memory) return;
    if (!atomic_compare_exchange_strong(&slot->stamp, &stamp, stamp | BUSY)) return;
    atomic_thread_fence(memory_order_release);
    memcpy(slot->key, piece->key, KEY_BYTES), memcpy(slot->ids, first, sizeof slot->ids);
    atomic_store_explicit(&slot->stamp, (stamp | COUNT | BUSY) + 1 + (work->out - first), memory_order_release);
}

/* It may write CACHED_IDS beyond the ids that it puts. */
static void put_pieces(Work *work, Text at, Text end, int has_lead) {
    const Tables *tables = work->tables;
    Piece pieces[PIECES_AHEAD + 1];
    for (int count; at < end; has_lead = 0) {
        for (count = 0; count < PIECES_AHEAD && at < end; count++) {
            Text after = after_piece(tables, at, end);
            look_ahead(tables, pieces + count, at, after, end, has_lead && !count);
            at = after;
        }
        pieces[count].start = at;
        for (int each = 0; each < count; each++)
            put_piece(work, pieces + each, pieces[each + 1].start, has_lead && !each);
    }
}
