-- Storing and removing entries, and keeping them within the bound.

local KEY_COST = 250 -- bytes that a key and its rows in a partition take, besides its value
-- How many of a filter's recently added keys are kept, and for how many milliseconds.
local ADDED_KEPT, ADDED_LASTS = 100000, 7 * 86400000
local PARTITIONS = { 'expiring', 'forever', 'misses' }

-- Whether any of these tags may have been invalidated after `position` in the stream.
local function invalidated_since(position, inherited)
  local events = redis.call('XRANGE', of_type('stream', key('news')), '(' .. position, '+', 'COUNT', 1000)
  for _, event in ipairs(events) do
    for tag in string.gmatch(event[2][6] == 'invalidate' and event[2][8] or '', '%S+') do
      if tag == 'all' or string.find(inherited, tag, 1, true) then
        return true
      end
    end
  end
  return #events == 1000
end

-- Each partition lists its keys in the order of their eviction, and adds up their sizes.

local function partition_keys(partition)
  return of_type('zset', key('shelf', partition)), of_type('hash', key('sizes', partition))
end

local function unlist(partition, name)
  local order, sizes = partition_keys(partition)
  local size = redis.call('HGET', sizes, name)
  redis.call('ZREM', order, name)
  if size then
    redis.call('HDEL', sizes, name)
    redis.call('HINCRBY', sizes, 'total', -size)
  end
end

local function list_in(partition, name, size, rank)
  local order, sizes = partition_keys(partition)
  rank = math.max(rank, redis.call('ZSCORE', order, name) or 0)
  local before = redis.call('HGET', sizes, name) or 0
  redis.call('ZADD', order, rank, name)
  redis.call('HSET', sizes, name, size)
  redis.call('HINCRBY', sizes, 'total', size - before)
end

local function tidy(partition, budget, most)
  local order, sizes = partition_keys(partition)
  if partition ~= 'forever' then
    for _, name in ipairs(redis.call('ZRANGEBYSCORE', order, 0, now, 'LIMIT', 0, most)) do
      unlist(partition, name)
    end
  end
  while budget and tonumber(redis.call('HGET', sizes, 'total') or 0) > budget do
    local first = redis.call('ZRANGE', order, 0, 0)[1]
    if not first then
      break
    end
    -- A flood of misses must not evict a tag, since real entries may share it.
    if partition ~= 'misses' or not string.find(first, key('tag'), 1, true) then
      redis.call('DEL', first)
    end
    unlist(partition, first)
  end
  local last = redis.call('ZRANGE', order, -1, -1, 'WITHSCORES')[2]
  if not last then
    redis.call('DEL', sizes)
  elseif partition ~= 'forever' then
    redis.call('PEXPIREAT', order, last)
    redis.call('PEXPIREAT', sizes, last)
  end
end

local function let_go(id, token, lane, stamp)
  local lease = key('lease', id, stamp)
  if text(lease) == token then
    redis.call('DEL', lease)
  end
  redis.call('ZREM', of_type('zset', key('places', lane)), token)
end

function operations.renew(id, token, lane, stamp, with_lease)
  write_even_if_full()
  local lease = key('lease', id, stamp)
  if with_lease ~= '1' then
    let_go(id, token, lane, stamp)
  elseif (text(lease) or token) == token then
    redis.call('SET', lease, token, 'PX', LEASE)
  end
  take_place(lane, token)
  for _, tag in ipairs(tags_from(7)) do
    keep_for(tag, LEASE)
  end
end

-- If the reply to `begin` was lost, the worker lacks the stamp, so the stored one is used.
function operations.release(id, token, lane, stamp)
  write_even_if_full()
  let_go(id, token, lane, text(key('claim', token)) or stamp)
  redis.call('DEL', key('claim', token))
end

function operations.finish(id, token, lane, stamp, took, life, kept, miss, budget, payload, version, inherited, position)
  local tags, entry = tags_from(15), key('entry', id)
  -- The stored entry stays if its load began after this one.
  local created, its_took = string.match(start_of(entry), '^(%d+) %d+ (%d+) ')
  local overtaken = created and created - now <= 0 and created - its_took > now - took
  local valid = stamp_of(tags) == stamp and not overtaken
  valid = valid and (inherited == '' or position ~= '' and not invalidated_since(position, inherited))
  tags = with_inherited(tags, inherited)
  for _, tag in ipairs(valid and tags or {}) do
    if not text(tag) then
      redis.pcall('SET', tag, token .. now, 'PX', LEASE)
    end
  end
  local whole = stamp_of(tags)
  local more = version == '' and '' or string.format(' %s %d', version, #inherited / TAG_LENGTH)
  local value = string.format('%d %d %d %s %s%s\n', now, life, took, miss, whole or '', more) .. inherited .. payload
  local stored = valid and whole and redis.pcall('SET', entry, value)['ok']
  write_even_if_full()
  kept = tonumber(kept)
  if stored then
    local partition = miss == '1' and 'misses' or kept == FOR_EVER and 'forever' or 'expiring'
    local rank = now + math.max(kept, 0)
    if kept ~= FOR_EVER then
      redis.call('PEXPIRE', entry, kept)
    end
    for _, each in ipairs(PARTITIONS) do
      unlist(each, entry)
    end
    list_in(partition, entry, KEY_COST + #value, rank)
    for _, tag in ipairs(tags) do
      keep_for(tag, kept)
      list_in(partition, tag, KEY_COST, rank + 1)
    end
    tidy(partition, tonumber(budget), 4 + 2 * #tags)
  elseif valid and miss == '1' then
    redis.call('DEL', entry)
  end
  operations.release(id, token, lane, stamp)
end

-- A server that has restarted, or has taken over from another, may be behind with invalidations.
function operations.connected(process, trusted)
  write_even_if_full()
  if trusted ~= '1' or (text(key('server')) or process) ~= process then
    redis.call('DEL', key('tag', 'all'))
  end
  redis.call('SET', key('server'), process)
end

-- Records how far a worker has read the stream, or `+inf` while it cannot read it.
function operations.heard(worker, rank)
  write_even_if_full()
  redis.call('ZADD', of_type('zset', key('heard')), rank, worker)
  redis.call('PEXPIRE', key('heard'), 10000)
end

-- Counts the other workers that have not read up to `rank`, and are alive past `now + least`.
function operations.behind(worker, rank, least)
  local count, heard = 0, of_type('zset', key('heard'))
  for _, other in ipairs(redis.call('ZRANGEBYSCORE', heard, '-inf', '(' .. rank)) do
    local alive = tonumber(redis.call('ZSCORE', of_type('zset', key('workers')), other))
    if not alive then
      redis.call('ZREM', heard, other)
    elseif other ~= worker and alive > now + least then
      count = count + 1
    end
  end
  return count
end

function operations.claim(database)
  write_even_if_full()
  if not text(key('database')) then
    redis.call('SET', key('database'), database)
  end
  return text(key('database'))
end

function operations.invalidate(worker, body)
  write_even_if_full()
  for tag in string.gmatch(body, '%S+') do
    redis.call('DEL', key('tag', tag), key('entry', tag)) -- An entry's own name counts as a tag.
  end
  return publish(worker, 'invalidate', body)
end

function operations.add_keys(worker, filter, hashes)
  write_even_if_full()
  local added = of_type('list', key('added', filter))
  for hash in string.gmatch(hashes, '%S+') do
    redis.call('RPUSH', added, hash)
  end
  redis.call('LTRIM', added, -ADDED_KEPT, -1)
  redis.call('PEXPIRE', added, ADDED_LASTS)
  publish(worker, 'keys', filter .. ' ' .. hashes)
end

function operations.beat(worker, lasts)
  write_even_if_full()
  local workers = of_type('zset', key('workers'))
  redis.call('ZADD', workers, now + lasts, worker)
  for _, gone in ipairs(redis.call('ZRANGEBYSCORE', workers, 0, now)) do
    redis.call('ZREM', of_type('zset', key('heard')), gone)
  end
  redis.call('ZREMRANGEBYSCORE', workers, 0, now)
  keep_for(workers, tonumber(lasts))
  if redis.call('PTTL', workers) == -1 then
    redis.call('PEXPIRE', workers, lasts)
  end
  local id = newest() or publish(worker, 'start', '')
  redis.call('PEXPIRE', key('news'), EVENTS_LASTS)
  local found = { now, redis.call('ZCARD', workers), id }
  for _, partition in ipairs(PARTITIONS) do
    tidy(partition, nil, 500)
    found[#found + 1] = tonumber(redis.call('HGET', key('sizes', partition), 'total') or 0)
  end
  return found
end
