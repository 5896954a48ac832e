-- These files are joined into one script, which starts here. KEYS[1] is the prefix of all keys. It
-- holds a hash tag, so that in a cluster they share a slot. ARGV[1] names the operation. Times are
-- milliseconds on this server's clock. docs/stored-format.md describes the keys.

local prefix = KEYS[1]
local clock = redis.call('TIME')
local now = clock[1] * 1000 + math.floor(clock[2] / 1000)

local EVENTS_KEPT, EVENTS_LASTS = 10000, 86400000

local function key(...)
  return prefix .. table.concat({ ... }, ':')
end

-- A Redis that is out of memory refuses only a script's first write, and never a delete. So after
-- this delete, the script can still write the small keys that protect the database.
local function write_even_if_full()
  redis.call('DEL', key('nothing'))
end

-- Returns `name`, after deleting the key if it holds another type.
local function of_type(kind, name)
  local found = redis.call('TYPE', name)['ok']
  if found ~= kind and found ~= 'none' then
    redis.call('DEL', name)
  end
  return name
end

local function text(name)
  local value = redis.pcall('GET', name)
  return type(value) == 'string' and value or nil
end

-- The event stream. Each item names the one before it, so a reader can tell that it has missed some.

local function newest()
  local item = redis.call('XREVRANGE', of_type('stream', key('news')), '+', '-', 'COUNT', 1)[1]
  return item and item[1]
end

local function publish(worker, kind, body)
  local stream = key('news')
  local id = redis.call('XADD', stream, 'MAXLEN', '~', EVENTS_KEPT, '*',
    'after', newest() or '', 'from', worker, 'kind', kind, 'body', body)
  redis.call('PEXPIRE', stream, EVENTS_LASTS)
  return id
end

local operations = {}
