/* The tables of one tokenizer, which never change once they are made, and characters of valid UTF-8. */

#define METASPACE 0x2581
#define NONE (-1)
#define CODE_POINTS 0x110000
#define JOIN_BITS (1 << 20)
/* As in tables.py, which refuses larger ids and ranks. */
#define ID_BITS 21
#define RANK_BITS 22
#define NO_RANK ((1u << RANK_BITS) - 1)
/* In the trie, the edge from the node at which a token ends. */
#define TOKEN_END 256

/* As in forms.py: where a stretch is cut, and which stretches get a space before them. */
enum { CUT_UNJOINED, CUT_NOWHERE, CUT_GPT2, CUT_CL100K, CUT_O200K };
enum { LEAD_NONE, LEAD_EVERY, LEAD_MISSING, LEAD_FIRST };
/* As in tables.py: the roots of the trie, and the flags of a token. */
enum { RAW_TOKENS, NORMALIZED_TOKENS, UNMERGED_TOKENS, ROOTS };
enum { SPECIAL = 1, LSTRIP = 2, RSTRIP = 4 };
/* As in characters.py: the kinds of characters, and the two values of `order` that are no combining class. */
enum { UPPER = 1, LOWER = 2, CASELESS = 4, MARK = 8, NUMBER = 16, BLANK = 32, NEWLINE = 64, OTHER = 128 };
enum { MAY_CHANGE = 254, DISPUTED = 255 };

typedef const uint8_t *Text;
typedef struct { int32_t left, right, id, extra; } Row;
typedef struct { Row *rows; int shift; } Map;
/* Each merge is in one of two places that follow from its ids, as those ids and then its rank. */
typedef struct { uint64_t *places; int shift; int32_t *merged_ids; } Merges;
typedef struct { int cut, lead, most_digits, has_contractions, marks_are_letters; } Form;
typedef struct Cache Cache;

typedef struct {
    Form form;
    Merges merges;
    Map chars; /* (character, 0): its id. A space stands for the metaspace. */
    Map trie;  /* (node, byte): the next node. (node, TOKEN_END): a token's id and flags. */
    int32_t byte_ids[256], ascii_ids[128];
    uint8_t joins[JOIN_BITS / 8], starts_token[ROOTS][256];
    /* How many bytes can start a token, and one of them. */
    int starts[ROOTS], a_start[ROOTS];
    uint8_t kinds[CODE_POINTS], order[CODE_POINTS];
    Cache *cache;
} Tables;

/* The row of this key, or else the free one where it would go, whose id is NONE. */
static inline Row *find(const Map *map, int32_t left, int32_t right) {
    uint64_t place = ((uint64_t)left << 32 | (uint32_t)right) * 0x9E3779B97F4A7C15 >> map->shift;
    for (;; place = (place + 1) & UINT64_MAX >> map->shift) {
        Row *row = map->rows + place;
        if ((row->left == left && row->right == right) || row->id == NONE) return row;
    }
}

static inline uint64_t *place_of(const Merges *merges, uint64_t pair, int which) {
    return merges->places + (pair * (which ? 0xC2B2AE3D27D4EB4F : 0x9E3779B97F4A7C15) >> merges->shift);
}

/* NO_RANK unless the two merge. It has no branch, so that several calls wait for memory together. */
static inline uint32_t rank_of(const Merges *merges, int32_t left, int32_t right) {
    uint64_t pair = (uint64_t)left << ID_BITS | right;
    uint64_t one = *place_of(merges, pair, 0) ^ pair << RANK_BITS;
    uint64_t other = *place_of(merges, pair, 1) ^ pair << RANK_BITS;
    uint64_t least = Py_MIN(one, other);
    return Py_MIN(least, NO_RANK);
}

/* The longest token at `*at`, which is moved past it. Without one, `*at` moves on by a byte. */
static const Row *next_token(const Tables *tables, int root, Text *at, Text end) {
    const Row *token = NULL, *found;
    Text next = (*at)++;
    for (int32_t node = root; next < end && (node = find(&tables->trie, node, *next++)->id) != NONE;) {
        if ((found = find(&tables->trie, node, TOKEN_END))->id != NONE) token = found, *at = next;
    }
    return token;
}

/* Several pairs share a bit, which costs a cut that could have been made, and changes no id. */
static inline uint32_t join_bit(uint32_t before, uint32_t after) { return (before * 1031 + after) % JOIN_BITS; }

static inline int may_join(const Tables *tables, uint32_t before, uint32_t after) {
    uint32_t bit = join_bit(before, after);
    return tables->joins[bit / 8] >> bit % 8 & 1;
}

static inline uint32_t next_char(Text *at) {
    uint32_t code = *(*at)++;
    if (code < 0x80) return code;
    int more = code < 0xE0 ? 1 : code < 0xF0 ? 2 : 3;
    for (code &= 0x3F >> more; more--;) code = code << 6 | (*(*at)++ & 0x3F);
    return code;
}

static inline uint32_t next_symbol(Text *at) {
    uint32_t code = next_char(at);
    return code == METASPACE ? ' ' : code;
}

static inline Text previous_char(Text at) {
    while ((*--at & 0xC0) == 0x80) {}
    return at;
}
