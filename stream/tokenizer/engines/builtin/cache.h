/* Turns a stretch into ids, piece by piece. A piece is merged only if the cache, which all threads share, lacks it.

   Entries lie end to end in the order in which they were made, so the common ones are close together. An entry never
   changes once the index shows it, and so reading needs no lock. A full cache is emptied between two batches. */

#define INDEX_BITS 21
#define MOST_PROBES 16
/* An item of the index is 0, or else a byte of its piece's hash and then the place of its entry. */
#define PLACE_BITS 24
#define ENTRY_WORDS (10 << 20)
#define LONGEST_CACHED 1024
/* So much of every key is compared, and so many ids are copied, at once: a branch on their number is mispredicted. */
#define HEAD_BYTES 16
#define IDS_AT_ONCE 8
/* So many pieces are found before any is looked up, to give their entries time to come from memory. */
#define PIECES_AHEAD 64

/* An entry is a Header, the piece's bytes up to a whole word, and its ids. */
typedef struct { uint16_t size_and_lead, count; } Header;

struct Cache {
    _Atomic uint32_t index[(1 << INDEX_BITS) + MOST_PROBES];
    uint32_t entries[ENTRY_WORDS + IDS_AT_ONCE];
    _Atomic size_t used;
    /* The calls that are encoding. The GIL guards it. */
    int users;
};

typedef struct { Text start; uint64_t head[2]; _Atomic uint32_t *item; uint32_t tag; } Piece;

static void empty_if_full(Cache *cache) {
    if (cache->users || cache->used < ENTRY_WORDS) return;
    memset((void *)cache->index, 0, sizeof cache->index);
    cache->used = 0;
}

/* The first bytes at `at`, with zeros beyond `size`. HEAD_BYTES can be read there. */
static inline void read_head(uint64_t *head, Text at, size_t size) {
    static const uint64_t ones_then_zeros[4] = {UINT64_MAX, UINT64_MAX};
    uint64_t mask[2];
    memcpy(head, at, HEAD_BYTES);
    memcpy(mask, (Text)ones_then_zeros + HEAD_BYTES - Py_MIN(size, HEAD_BYTES), HEAD_BYTES);
    head[0] &= mask[0], head[1] &= mask[1];
}

/* Bytes can be read up to `limit`. */
static inline void look_ahead(Cache *cache, Piece *piece, Text start, Text end, Text limit) {
    size_t size = end - start;
    uint8_t padded[HEAD_BYTES];
    Text readable = limit - start < HEAD_BYTES ? memcpy(memset(padded, 0, HEAD_BYTES), start, size) : start;
    read_head(piece->head, readable, size);
    uint64_t hash = piece->head[0] * 0x9E3779B97F4A7C15 + piece->head[1] * 0xC2B2AE3D27D4EB4F + size, word;
    for (size_t rest = size; rest > HEAD_BYTES; rest -= 8)
        memcpy(&word, start + rest - 8, 8), hash = (hash ^ hash >> 32 ^ word) * 0x9E3779B97F4A7C15;
    hash = (hash ^ hash >> 32) * 0xD6E8FEB86659FD93;
    piece->start = start, piece->tag = (uint32_t)hash >> PLACE_BITS << PLACE_BITS;
    __builtin_prefetch((void *)(piece->item = cache->index + (hash >> (64 - INDEX_BITS))));
}

static inline int put_cached(Work *work, const uint32_t *entry, const Piece *piece, size_t size, int has_lead) {
    Header header;
    uint64_t head[2];
    Text key = (Text)(entry + 1);
    memcpy(&header, entry, sizeof header), read_head(head, key, size);
    if ((header.size_and_lead ^ (2 * size + has_lead)) | (head[0] ^ piece->head[0]) | (head[1] ^ piece->head[1]))
        return 0;
    if (size > HEAD_BYTES && memcmp(key, piece->start, size)) return 0;
    const uint32_t *ids = entry + 1 + (size + 3) / 4;
    memcpy(work->out, ids, IDS_AT_ONCE * sizeof *ids);
    if (header.count > IDS_AT_ONCE) memcpy(work->out, ids, header.count * sizeof *ids);
    work->out += header.count;
    return 1;
}

/* `item` was free, unless the index is crowded there. The room is taken either way, so such a cache soon is full. */
static void keep(Cache *cache, _Atomic uint32_t *item, const Piece *piece, Header header, const int32_t *ids) {
    size_t size = header.size_and_lead / 2, key_words = (size + 3) / 4, words = 1 + key_words + header.count;
    size_t place = 1 + atomic_fetch_add_explicit(&cache->used, words, memory_order_relaxed);
    if (place + words > ENTRY_WORDS) return;
    uint32_t *entry = cache->entries + place, free = 0;
    memcpy(entry, &header, sizeof header), memcpy(entry + 1, piece->start, size);
    memcpy(entry + 1 + key_words, ids, header.count * sizeof *ids);
    atomic_compare_exchange_strong(item, &free, piece->tag | place);
}

static inline void put_piece(Work *work, Cache *cache, const Piece *piece, Text end, int has_lead) {
    size_t size = end - piece->start;
    _Atomic uint32_t *item = piece->item;
    for (uint32_t found; item < piece->item + MOST_PROBES - 1; item++) {
        if (!(found = atomic_load_explicit(item, memory_order_acquire))) break;
        uint32_t place = found ^ piece->tag;
        if (place < 1 << PLACE_BITS && put_cached(work, cache->entries + place, piece, size, has_lead)) return;
    }
    int32_t *first = work->out;
    put_merged(work, piece->start, end, has_lead);
    if (size <= LONGEST_CACHED && !work->out_of_memory)
        keep(cache, item, piece, (Header){2 * size + has_lead, work->out - first}, first);
}

/* It may write IDS_AT_ONCE beyond the ids that it puts. */
static void put_pieces(Work *work, Text at, Text end, int has_lead) {
    const Tables *tables = work->tables;
    Cache *cache = tables->cache;
    Piece pieces[PIECES_AHEAD + 1];
    for (Piece *last; at < end; has_lead = 0) {
        for (last = pieces; last < pieces + PIECES_AHEAD && at < end; last++) {
            Text after = after_piece(tables, at, end);
            look_ahead(cache, last, at, after, end);
            at = after;
        }
        last->start = at;
        for (Piece *piece = pieces; piece < last; piece++) {
            uint32_t likely = atomic_load_explicit(piece->item, memory_order_relaxed) % (1 << PLACE_BITS);
            __builtin_prefetch(cache->entries + likely);
        }
        for (Piece *piece = pieces; piece < last; piece++)
            put_piece(work, cache, piece, piece[1].start, has_lead && piece == pieces);
    }
}
