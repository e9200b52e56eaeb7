-- Lets a test run Lua in a live Neovim: a JSON string of code in on stdin, a JSON result out.

_G.notices = {}
vim.notify = function(message)
  table.insert(_G.notices, message)
end

local pending = ""
vim.fn.stdioopen({
  on_stdin = function(channel, items)
    pending = pending .. table.concat(items, "\n")
    if pending:sub(-1) == "\n" then
      local code = vim.json.decode(pending)
      pending = ""
      local ok, value = pcall(function()
        return assert(loadstring(code))()
      end)
      vim.fn.chansend(channel, vim.json.encode({ ok = ok, value = value }) .. "\n")
    end
  end,
})
