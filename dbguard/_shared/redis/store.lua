-- The primitives of store.py. KEYS[1] is the prefix of all keys. It holds a hash tag, so that in a
-- cluster they share a slot. ARGV[1] names the operation. Times are milliseconds on this server's
-- clock. The constants in capitals are put in front by store.py.

local prefix, operation = KEYS[1], ARGV[1]
local clock = redis.call('TIME')
local now = clock[1] * 1000 + math.floor(clock[2] / 1000)
local FOR_EVER = -1
local LOG_LASTS = 86400000

-- A Redis that is out of memory refuses only a script's first write, and never a delete. So after
-- this delete, the script can still write the small keys that protect the database.
local function write_even_if_full()
  redis.call('DEL', prefix .. 'nothing')
end

-- Returns the whole key, after deleting it if it holds another type.
local function of_type(kind, name)
  local found = redis.call('TYPE', prefix .. name)['ok']
  if found ~= kind and found ~= 'none' then
    redis.call('DEL', prefix .. name)
  end
  return prefix .. name
end

local function keep_for(key, lasts)
  local left = redis.call('PTTL', key)
  if lasts == FOR_EVER then
    redis.call('PERSIST', key)
  elseif left >= 0 and left < lasts then
    redis.call('PEXPIRE', key, lasts)
  end
end

local function expiry(lasts)
  if lasts ~= FOR_EVER then
    return 'PX', lasts
  end
end

-- Leases. One with a single slot is a string, and one with more is a sorted set.

if operation == 'acquire' then
  write_even_if_full()
  local name, holder, lasts, slots = ARGV[2], ARGV[3], tonumber(ARGV[4]), tonumber(ARGV[5])
  if slots == 1 then
    local lease = of_type('string', name)
    local left, other = redis.call('PTTL', lease), redis.call('GET', lease)
    if other and other ~= holder then
      if left < 0 or left > lasts then -- The key was damaged, or the clock was stepped back.
        redis.call('PEXPIRE', lease, lasts)
      end
      return { other }
    end
    redis.call('SET', lease, holder, 'PX', lasts)
    return { holder }
  end
  local lease = of_type('zset', name)
  redis.call('ZREMRANGEBYSCORE', lease, 0, now)
  if not redis.call('ZSCORE', lease, holder) and redis.call('ZCARD', lease) >= slots then
    return redis.call('ZRANGE', lease, 0, -1)
  end
  redis.call('ZADD', lease, now + lasts, holder)
  redis.call('PEXPIRE', lease, lasts)
  return { holder }
end

if operation == 'release' then
  local lease, holder = prefix .. ARGV[2], ARGV[3]
  if redis.call('TYPE', lease)['ok'] == 'zset' then
    redis.call('ZREM', lease, holder)
  elseif redis.pcall('GET', lease) == holder then
    redis.call('DEL', lease)
  end
  return 1
end

-- Boards are hashes. A field that expires starts with a zero byte, the time and a space.

local function split(stored)
  local lapses, start = string.match(stored, '^%z(%d+) ()')
  return lapses and string.sub(stored, start) or stored, lapses and math.max(0, lapses - now) or FOR_EVER
end

local function read(board)
  local stored, found = redis.call('HGETALL', board), {}
  for at = 1, #stored, 2 do
    local value, left = split(stored[at + 1])
    if left == 0 then
      redis.call('HDEL', board, stored[at])
    else
      found[#found + 1] = { stored[at], value, left }
    end
  end
  return found
end

if operation == 'read' then
  return read(of_type('hash', ARGV[2]))
end

if operation == 'post' then
  write_even_if_full()
  local board, lasts, replace = of_type('hash', ARGV[2]), tonumber(ARGV[3]), ARGV[4] == '1'
  local head = lasts == FOR_EVER and '' or '\0' .. string.format('%d ', now + lasts)
  local new, grown = redis.call('EXISTS', board) == 0, 0
  for at = 5, #ARGV, 3 do
    local field, removed, value = ARGV[at], ARGV[at + 1] == '1', ARGV[at + 2]
    local old = not replace and redis.call('HGET', board, field)
    if removed then
      redis.call('HDEL', board, field)
    elseif not old or select(2, split(old)) == 0 then
      grown = grown + redis.call('HSET', board, field, head .. value)
      if new and lasts ~= FOR_EVER then
        redis.call('PEXPIRE', board, lasts)
      end
      keep_for(board, lasts)
    end
  end
  if grown > 0 then
    read(board) -- This removes what has expired, in case nobody reads the board.
  end
  return 1
end

-- The log is a stream, whose items each name the one before.

if operation == 'append' or operation == 'newest' then
  write_even_if_full()
  local log = of_type('stream', 'news')
  local newest = redis.call('XREVRANGE', log, '+', '-', 'COUNT', 1)[1]
  local position = newest and newest[1]
  for at = 5, #ARGV do
    redis.call('DEL', prefix .. ARGV[at])
  end
  if operation == 'append' or not position then
    position = redis.call('XADD', log, 'MAXLEN', '~', RECORDS_KEPT, '*',
      'after', position or '', 'from', ARGV[2], 'kind', ARGV[3], 'body', ARGV[4])
  end
  redis.call('PEXPIRE', log, LOG_LASTS)
  return position
end

-- Values are strings. Each part lists its keys in the order of their eviction, with their sizes.

if operation == 'add' then
  write_even_if_full()
  local lasts, found = tonumber(ARGV[3]), {}
  for at = 4, #ARGV do
    local key = of_type('string', ARGV[at])
    redis.call('SET', key, ARGV[2], 'NX', expiry(lasts))
    keep_for(key, lasts)
    found[#found + 1] = redis.call('GET', key)
  end
  return found
end

local function lists_of(part)
  return of_type('zset', 'shelf:' .. part), of_type('hash', 'sizes:' .. part)
end

local function unlist(order, sizes, key)
  local size = redis.call('HGET', sizes, key)
  redis.call('ZREM', order, key)
  if size then
    redis.call('HDEL', sizes, key)
    redis.call('HINCRBY', sizes, 'total', -size)
  end
end

local function list(order, sizes, key, size, rank)
  redis.call('ZADD', order, math.max(rank, redis.call('ZSCORE', order, key) or 0), key)
  redis.call('HINCRBY', sizes, 'total', size - (redis.call('HGET', sizes, key) or 0))
  redis.call('HSET', sizes, key, size)
end

-- Unlists up to `most` expired keys, evicts down to `bound`, and returns the part's size.
local function tidy(part, bound, most)
  local order, sizes = lists_of(part)
  if part ~= 'forever' then
    for _, key in ipairs(redis.call('ZRANGEBYSCORE', order, 0, now, 'LIMIT', 0, most)) do
      unlist(order, sizes, key)
    end
  end
  while redis.call('ZCARD', order) > 0 and tonumber(redis.call('HGET', sizes, 'total') or 0) > bound do
    local first = redis.call('ZRANGE', order, 0, 0)[1]
    redis.call('DEL', first)
    unlist(order, sizes, first)
  end
  local last = redis.call('ZRANGE', order, -1, -1, 'WITHSCORES')[2]
  if not last then
    redis.call('DEL', sizes)
  elseif part ~= 'forever' then
    redis.call('PEXPIREAT', order, last)
    redis.call('PEXPIREAT', sizes, last)
  end
  return tonumber(redis.call('HGET', sizes, 'total') or 0)
end

if operation == 'put' then
  local key, value, lasts, part, expected = prefix .. ARGV[2], ARGV[3], tonumber(ARGV[4]), ARGV[5], {}
  for at = 7, #ARGV, 2 do
    local start = redis.pcall('GETRANGE', prefix .. ARGV[at], 0, COMPARED - 1)
    if (type(start) == 'string' and start or '') ~= ARGV[at + 1] then
      return 0
    elseif ARGV[at + 1] ~= '' and ARGV[at] ~= ARGV[2] then
      expected[#expected + 1] = prefix .. ARGV[at]
    end
  end
  if not redis.pcall('SET', key, value, expiry(lasts))['ok'] then
    return 0 -- Redis is out of memory.
  end
  for _, other in ipairs(expected) do
    keep_for(other, lasts)
  end
  if part ~= '' then
    for _, each in ipairs(PARTS) do
      local order, sizes = lists_of(each)
      unlist(order, sizes, key)
    end
    local rank, order, sizes = now + math.max(lasts, 0), lists_of(part)
    list(order, sizes, key, KEY_COST + #value, rank)
    for _, other in ipairs((lasts == FOR_EVER or lasts > BRIEF) and expected or {}) do
      list(order, sizes, other, KEY_COST, rank + 1)
    end
    tidy(part, tonumber(ARGV[6]), 4 + 2 * #expected)
  end
  return 1
end

if operation == 'sizes' then
  write_even_if_full()
  local found = {}
  for at, part in ipairs(PARTS) do
    found[at] = tidy(part, math.huge, 500)
  end
  return found
end
